#include "coherence/changes.h"

// These read whole blocks around the program's objects, while it writes them.
#define UNCHECKED __attribute__((no_sanitize("address", "thread")))

// 0xff in each byte that is not zero.
static uint64_t nonzero_bytes(uint64_t word)
{
    const uint64_t low_bits = 0x7f7f7f7f7f7f7f7f;
    return ((((word & low_bits) + low_bits) | word) >> 7 & 0x0101010101010101) * 0xff;
}

// Between a bit for each byte of a word, and 0xff in each.
static uint64_t bytes_of(uint64_t bits)
{
    return nonzero_bytes((bits & 0xff) * 0x0101010101010101 & 0x8040201008040201);
}

static uint64_t bits_of(uint64_t bytes)
{
    return (bytes & 0x8040201008040201) * 0x0101010101010101 >> 56;
}

uint64_t change_mask_of(uint64_t block, struct span bytes)
{
    struct span part = span_intersection((struct span){block, CHANGE_BYTES}, bytes);
    return part.size ? UINT64_MAX >> (CHANGE_BYTES - part.size) << (part.start - block) : 0;
}

UNCHECKED static bool block_differs(const uint64_t *words, const uint64_t *baseline)
{
    uint64_t difference = 0;
    for (size_t i = 0; i < CHANGE_WORDS; i++)
        difference |= words[i] ^ baseline[i];
    return difference;
}

UNCHECKED size_t changes_collect(struct replica from, struct span bytes, bool forced,
                                 struct change *changes)
{
    struct change *next = changes;
    for (uint64_t at = round_down(bytes.start, CHANGE_BYTES); at < span_end(bytes);
         at += CHANGE_BYTES) {
        const uint64_t *words = (const uint64_t *)(from.memory + (at - from.start));
        uint64_t *baseline = from.baseline ? (uint64_t *)(from.baseline + (at - from.start))
                                           : memset(next->words, 0, sizeof next->words);
        if (!forced && !block_differs(words, baseline))
            continue;
        uint64_t considered = change_mask_of(at, bytes);
        next->address = at;
        next->mask = 0;
        for (size_t i = 0; i < CHANGE_WORDS; i++) {
            uint64_t value = __atomic_load_n(&words[i], __ATOMIC_ACQUIRE);
            uint64_t chosen = bytes_of(considered >> 8 * i);
            chosen &= forced ? UINT64_MAX : nonzero_bytes(value ^ baseline[i]);
            next->words[i] = baseline[i] = (baseline[i] & ~chosen) | (value & chosen);
            next->mask |= bits_of(chosen) << 8 * i;
        }
        next += next->mask != 0;
    }
    return (size_t)(next - changes);
}

// A locked instruction is slow, so one is used only where plain stores would tear the word or
// touch another byte.
UNCHECKED static void store_bytes(uint64_t *to, uint64_t value, uint64_t bits)
{
    unsigned first = (unsigned)__builtin_ctzll(bits);
    void *part = (uint8_t *)to + first;
    if (bits == 0xff) {
        __atomic_store_n(to, value, __ATOMIC_RELEASE);
    } else if (bits == 0x0f || bits == 0xf0) {
        __atomic_store_n((uint32_t *)part, (uint32_t)(value >> 8 * first), __ATOMIC_RELEASE);
    } else if (bits == 1U << first) {
        __atomic_store_n((uint8_t *)part, (uint8_t)(value >> 8 * first), __ATOMIC_RELEASE);
    } else {
        uint64_t chosen = bytes_of(bits);
        uint64_t old = __atomic_load_n(to, __ATOMIC_RELAXED);
        while (!__atomic_compare_exchange_n(to, &old, (old & ~chosen) | (value & chosen), true,
                                            __ATOMIC_RELEASE, __ATOMIC_RELAXED))
            ;
    }
}

UNCHECKED void change_apply(struct replica to, const struct change *change)
{
    size_t offset = change->address - to.start;
    for (size_t i = 0; i < CHANGE_WORDS; i++) {
        uint64_t bits = change->mask >> 8 * i & 0xff;
        if (bits)
            store_bytes((uint64_t *)(to.memory + offset) + i, change->words[i], bits);
        if (bits && to.baseline) {
            uint64_t *agreed = (uint64_t *)(to.baseline + offset) + i;
            *agreed ^= (*agreed ^ change->words[i]) & bytes_of(bits);
        }
    }
}

void changes_copy(struct replica from, uint8_t *to, struct span bytes)
{
    struct change changes[PAGE_BYTES / CHANGE_BYTES];
    for (struct span page; bytes.size; bytes = span_after(bytes, page)) {
        page = span_intersection(bytes, pages_of(bytes.start, 1));
        for (size_t i = 0, count = changes_collect(from, page, false, changes); i < count; i++)
            change_apply((struct replica){from.start, to, NULL}, &changes[i]);
    }
}
