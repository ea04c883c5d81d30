// The exported symbols that have generated trials.
#pragma once
#include "caller/trial.h"

enum subject_trait {
    SUBJECT_HAND_WRITTEN = 1, // culvert looks at its arguments, and may refuse a null by itself
    SUBJECT_REMEMBERED = 2,
    SUBJECT_LOCAL = 4, // this and the next are explained in calls.txt
    SUBJECT_QUIET = 8,
    SUBJECT_VARIED = 16, // its arguments have more forms than most
};

struct subject {
    const char *symbol; // null ends the list
    const char *area;
    const char *reaches;
    void *entry;
    void (*try)(void *entry);
    unsigned traits;
    int pointer_count;
    unsigned optional_pointers; // a bit for each
};

extern const struct subject subjects[];
