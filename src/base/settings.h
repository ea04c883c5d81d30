// The environment variables that culvert reads.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum setting {
    SETTING_SERVER,
    SETTING_TOKEN,
    SETTING_TOKEN_FILE,
    SETTING_INSECURE,
    SETTING_CONNECT_TIMEOUT,
    SETTING_GRACE,
    SETTING_STRANDS,
    SETTING_STATE,
    SETTING_MEMORY,
    SETTING_JOB,
    SETTING_LOG,
    SETTING_SYNC,
    SETTING_SPIN,
    SETTING_MIRROR,
    SETTING_WEIGHT_CACHE,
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

// 1 for 1, yes, on and true, 0 for their opposites, and -1 for anything else.
int flag_parse(const char *text);

// Each of these reports a bad value, and then gives the fallback.
bool setting_flag(enum setting setting, bool fallback);
unsigned setting_number(enum setting setting, unsigned least, unsigned most, unsigned fallback);
int64_t setting_duration(enum setting setting, int64_t least_ns, int64_t most_ns,
                         int64_t fallback_ns);
