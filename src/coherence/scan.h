// Finds addresses of host memory among bytes that are on their way to the GPU.
#pragma once
#include "base/spans.h"

#define SCAN_PREFETCH_BYTES (2 * KIB)

// The offset of the next word that lies in `hull`, or `size`. Words are counted from the start of
// the bytes, which is where an aligned pointer would be. Hardly any bytes hold one.
static inline size_t scan_for_address(const void *bytes, size_t size, size_t from, struct span hull,
                                      uint64_t *address)
{
    for (size_t at = from; hull.size && at + sizeof *address <= size; at += sizeof *address) {
        __builtin_prefetch((const char *)bytes + at + SCAN_PREFETCH_BYTES);
        memcpy(address, (const char *)bytes + at, sizeof *address);
        if (span_holds(hull, *address))
            return at;
    }
    return size;
}
