// Single bytes of a word that another thread, process or GPU writes too.
#pragma once
#include <stdbool.h>
#include <stdint.h>

// These read whole words around the program's objects, while it writes them.
#define UNCHECKED __attribute__((no_sanitize("address", "thread")))

// 0xff in each byte that is not zero.
static inline uint64_t nonzero_bytes(uint64_t word)
{
    const uint64_t low_bits = 0x7f7f7f7f7f7f7f7f;
    uint64_t top_bits = (((word & low_bits) + low_bits) | word) & ~low_bits;
    return (top_bits >> 7) * 0xff;
}

// Stores the bytes of `value` that are set in `chosen`, at once.
UNCHECKED static inline void store_bytes(uint64_t *to, uint64_t value, uint64_t chosen)
{
    if (chosen == UINT64_MAX) {
        __atomic_store_n(to, value, __ATOMIC_RELEASE);
        return;
    }
    uint64_t old = __atomic_load_n(to, __ATOMIC_RELAXED);
    while (!__atomic_compare_exchange_n(to, &old, (old & ~chosen) | (value & chosen), true,
                                        __ATOMIC_RELEASE, __ATOMIC_RELAXED))
        ;
}
