// A seeded generator (SplitMix64) that gives the same numbers everywhere.
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

struct random {
    uint64_t state;
};

static inline uint64_t random_word(struct random *random)
{
    uint64_t word = random->state += 0x9e3779b97f4a7c15ULL;
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9ULL;
    word = (word ^ word >> 27) * 0x94d049bb133111ebULL;
    return word ^ word >> 31;
}

static inline uint64_t random_below(struct random *random, uint64_t limit)
{
    return random_word(random) % limit;
}

// Below two to the given power, with small sizes as likely as large ones.
static inline uint64_t random_size(struct random *random, unsigned bits)
{
    uint64_t limit = (uint64_t)1 << random_below(random, bits + 1);
    return random_below(random, limit);
}

static inline void random_fill(struct random *random, void *bytes, size_t size)
{
    for (size_t at = 0; at < size; at += sizeof(uint64_t)) {
        uint64_t word = random_word(random);
        memcpy((char *)bytes + at, &word, size - at < sizeof word ? size - at : sizeof word);
    }
}
