// Sizes, alignment and hashing.
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)
#define TIB ((size_t)1 << 40)
#define PAGE_BYTES (4 * KIB)
#define CACHE_LINE 64
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

// A stretch of addresses.
struct span {
    uint64_t start;
    uint64_t size;
};

static inline uint64_t round_down(uint64_t value, uint64_t power_of_two)
{
    return value & ~(power_of_two - 1);
}

static inline uint64_t round_up(uint64_t value, uint64_t power_of_two)
{
    return round_down(value + power_of_two - 1, power_of_two);
}

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

// Never below zero.
static inline uint64_t sub_sat(uint64_t amount, uint64_t part)
{
    return amount - min_u64(amount, part);
}

// Saturates, so that a product that overflows fails the length check that follows it.
static inline uint64_t mul_sat(uint64_t count, uint64_t size)
{
    uint64_t product;
    return __builtin_mul_overflow(count, size, &product) ? UINT64_MAX : product;
}

static inline struct span pages_of(uint64_t start, uint64_t size)
{
    uint64_t first = round_down(start, PAGE_BYTES);
    return (struct span){first, round_up(start + size, PAGE_BYTES) - first};
}

static inline uint64_t hash_word(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) * 0x9e3779b97f4a7c15ULL;
    return hash ^ hash >> 32;
}

static inline uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t size)
{
    const char *at = bytes;
    uint64_t word;
    for (; size >= sizeof word; at += sizeof word, size -= sizeof word) {
        memcpy(&word, at, sizeof word);
        hash = hash_word(hash, word);
    }
    for (; size; size--)
        hash = hash_word(hash, (uint8_t)*at++);
    return hash;
}
