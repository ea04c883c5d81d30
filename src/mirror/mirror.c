#include "mirror/mirror.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "mirror/words.h"

#define WORD sizeof(uint64_t)
#define BLOCK_WORDS 8

static size_t lead_of(const struct mirror *mirror)
{
    return (uintptr_t)mirror->near % WORD;
}

// Carries those of the bytes in `allowed` that changed.
UNCHECKED static inline bool carry_word(uint64_t *to, const uint64_t *from, uint64_t *twin,
                                        uint64_t allowed)
{
    uint64_t value = __atomic_load_n(from, __ATOMIC_ACQUIRE);
    uint64_t changed = nonzero_bytes(value ^ *twin) & allowed;
    if (!changed)
        return false;
    *twin = value;
    store_bytes(to, value, changed);
    return true;
}

UNCHECKED static inline bool block_differs(const uint64_t *a, const uint64_t *b)
{
    uint64_t difference = 0;
    for (int i = 0; i < BLOCK_WORDS; i++)
        difference |= a[i] ^ b[i];
    return difference;
}

UNCHECKED static bool carry(const struct mirror *mirror, uint8_t *to_bytes,
                            const uint8_t *from_bytes)
{
    size_t lead = lead_of(mirror);
    uint64_t *to = (uint64_t *)(to_bytes - lead);
    const uint64_t *from = (const uint64_t *)(from_bytes - lead);
    uint64_t *twin = (uint64_t *)mirror->twin;
    size_t last = (lead + mirror->size - 1) / WORD;
    uint64_t first_bytes = UINT64_MAX << 8 * lead;
    uint64_t last_bytes = UINT64_MAX >> 8 * ((last + 1) * WORD - lead - mirror->size);
    if (last == 0)
        return carry_word(to, from, twin, first_bytes & last_bytes);

    bool changed = carry_word(to, from, twin, first_bytes);
    for (size_t block = 1; block < last; block += BLOCK_WORDS) {
        size_t end = smaller(block + BLOCK_WORDS, last);
        if (end - block == BLOCK_WORDS && !block_differs(from + block, twin + block))
            continue;
        for (size_t i = block; i < end; i++)
            changed |= carry_word(to + i, from + i, twin + i, UINT64_MAX);
    }
    return carry_word(to + last, from + last, twin + last, last_bytes) || changed;
}

bool mirror_push(struct mirror *mirror)
{
    return carry(mirror, mirror->far, mirror->near);
}

bool mirror_pull(struct mirror *mirror)
{
    return carry(mirror, mirror->near, mirror->far);
}

bool mirror_start(struct mirror *mirror)
{
    mirror->twin = mirror->size ? calloc(1, mirror->size + 2 * WORD) : NULL;
    if (!mirror->twin)
        return false;
    uint8_t *agreed = mirror->twin + lead_of(mirror);
    memcpy(agreed, mirror->near, mirror->size);
    memcpy(mirror->far, agreed, mirror->size);
    return true;
}

void mirror_stop(struct mirror *mirror)
{
    free(mirror->twin);
    mirror->twin = NULL;
}
