// The environment variables that culvert reads.
#pragma once
#include <stdbool.h>
#include <stddef.h>

enum setting {
    SETTING_SERVER,
    SETTING_LOG,
    SETTING_SYNC,
    SETTING_SPIN,
    SETTING_MIRROR,
    SETTING_STATS,
    SETTING_TRACE,
    SETTING_COUNT
};

struct setting_description {
    const char *name;
    const char *values;
    const char *help;
};

extern const struct setting_description settings[SETTING_COUNT];

// Copies the value without the white space around it. False if it is unset, blank or too long.
bool setting_text(enum setting setting, char *text, size_t capacity);

// The value's index among `choices`, which ends in NULL, in any case. A bad value is reported.
int setting_choice(enum setting setting, const char *const *choices, int fallback);

// Reads 1, yes, on and true, and their opposites.
bool setting_flag(enum setting setting, bool fallback);
