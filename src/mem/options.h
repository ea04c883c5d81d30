// The CULVERT_MEM_* environment variables.
#pragma once
#include <stdbool.h>

#include "culvert/mem.h"

enum cache_option {
    CACHE_NO,
    CACHE_YES,
    CACHE_TRY
};

#define HOOK_MODE_COUNT 3

extern const char *const hook_mode_names[HOOK_MODE_COUNT + 1]; // by enum culvert_mem_hooks

struct options {
    enum cache_option cache;
    enum culvert_mem_hooks modes[HOOK_MODE_COUNT]; // in order of preference, with no repeats
    unsigned mode_count;
    bool runtime_hooks;
};

// A bad value is reported, and leaves the default.
struct options options_read(void);
