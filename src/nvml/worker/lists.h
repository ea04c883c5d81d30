#pragma once
#include <string.h>

#include "nvml/private_calls.h"

// Hands over a list by NVML's convention: `count` comes with the room in `output`, and leaves with
// the number of entries even if they do not fit.
static inline nvmlReturn_t give_list(const void *entries, unsigned found, size_t unit,
                                     unsigned *count, void *output)
{
    if (!count)
        return NVML_ERROR_INVALID_ARGUMENT;
    unsigned room = output ? *count : 0;
    *count = found;
    if (found > room)
        return NVML_ERROR_INSUFFICIENT_SIZE;
    if (found)
        memcpy(output, entries, found * unit);
    return NVML_SUCCESS;
}
