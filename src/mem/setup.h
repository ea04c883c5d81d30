// What the library settled on at its first use. It never changes afterwards.
#pragma once
#include <stdbool.h>

#include "mem/errors.h"

struct setup {
    enum culvert_mem_hooks hooks;
    bool caches_types;
    bool cache_is_required;
    char why_no_hooks[ERROR_TEXT_BYTES];
};

const struct setup *setup_once(void);
