#include "mirror/changes.h"

#include "mirror/words.h"

#define BLOCK_WORDS (CHANGE_BYTES / sizeof(uint64_t))

// Between a bit for each byte of a word, and 0xff in each.
static uint64_t bytes_of(uint64_t bits)
{
    return nonzero_bytes((bits & 0xff) * 0x0101010101010101 & 0x8040201008040201);
}

static uint64_t bits_of(uint64_t bytes)
{
    return (bytes & 0x8040201008040201) * 0x0101010101010101 >> 56;
}

bool changes_exist(const uint8_t *memory, const uint8_t *twin, struct span bytes)
{
    return memcmp(memory + bytes.start, twin + bytes.start, bytes.size) != 0;
}

// `change->mask` comes in as the bytes to consider.
UNCHECKED static void collect_block(const uint64_t *words, uint64_t *twin, bool forced,
                                    struct change *change)
{
    uint64_t considered = change->mask;
    change->mask = 0;
    for (size_t i = 0; i < BLOCK_WORDS; i++) {
        uint64_t value = change->words[i] = __atomic_load_n(&words[i], __ATOMIC_ACQUIRE);
        uint64_t chosen = bytes_of(considered >> 8 * i);
        if (!forced)
            chosen &= nonzero_bytes(value ^ twin[i]);
        twin[i] = (twin[i] & ~chosen) | (value & chosen);
        change->mask |= bits_of(chosen) << 8 * i;
    }
}

size_t changes_collect(const uint8_t *memory, uint8_t *twin, struct span bytes, bool forced,
                       struct change *changes)
{
    size_t count = 0;
    for (uint64_t at = bytes.start, end = at + bytes.size, next; at < end; at = next) {
        uint64_t first = round_down(at, CHANGE_BYTES);
        next = smaller(first + CHANGE_BYTES, end);
        if (!forced && memcmp(memory + first, twin + first, CHANGE_BYTES) == 0)
            continue;
        changes[count].block = first / CHANGE_BYTES;
        changes[count].mask = UINT64_MAX >> (CHANGE_BYTES - (next - at)) << (at - first);
        collect_block((const uint64_t *)(memory + first), (uint64_t *)(twin + first), forced,
                      &changes[count]);
        count += changes[count].mask != 0;
    }
    return count;
}

UNCHECKED void change_apply(uint8_t *memory, uint8_t *twin, const struct change *change)
{
    uint64_t *words = (uint64_t *)memory + change->block * BLOCK_WORDS;
    uint64_t *agreed = (uint64_t *)twin + change->block * BLOCK_WORDS;
    for (size_t i = 0; i < BLOCK_WORDS; i++) {
        uint64_t chosen = bytes_of(change->mask >> 8 * i);
        if (chosen) {
            store_bytes(&words[i], change->words[i], chosen);
            agreed[i] = (agreed[i] & ~chosen) | (change->words[i] & chosen);
        }
    }
}
