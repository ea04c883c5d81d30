#include "base/range_index.h"

#include <stdlib.h>

#define BLOCK_ENTRIES 64

struct range_entry {
    uint64_t start;
    void *target;
};

// Never empty.
struct block {
    size_t count;
    struct range_entry spans[BLOCK_ENTRIES];
};

// The position after the last span that starts at or before some address.
struct place {
    size_t block;
    size_t slot; // zero only if there is no such span
};

static size_t count_up_to(const struct range_entry *entries, size_t count, uint64_t address)
{
    size_t low = 0;
    for (; count > 1; count -= count / 2)
        low += entries[low + count / 2].start <= address ? count / 2 : 0;
    return low + (count && entries[low].start <= address);
}

static struct block *block_at(const struct range_index *index, size_t number)
{
    return index->blocks[number].target;
}

// The index must have a block.
static struct place locate(const struct range_index *index, uint64_t address)
{
    size_t number = larger(count_up_to(index->blocks, index->block_count, address), 1) - 1;
    const struct block *block = block_at(index, number);
    // The search's reads depend on each other, so their lines are all requested first.
    for (size_t at = 0; at < sizeof *block; at += CACHE_LINE)
        __builtin_prefetch((const char *)block + at);
    return (struct place){number, count_up_to(block->spans, block->count, address)};
}

struct span *range_index_first(const struct range_index *index, uint64_t start, uint64_t end)
{
    if (!index->block_count || start >= end)
        return NULL;
    struct place place = locate(index, start);
    const struct block *block = block_at(index, place.block);
    struct span *before = place.slot ? block->spans[place.slot - 1].target : NULL;
    if (before && start - before->start < before->size)
        return before;
    const struct range_entry *after = NULL;
    if (place.slot < block->count)
        after = &block->spans[place.slot];
    else if (place.block + 1 < index->block_count)
        after = block_at(index, place.block + 1)->spans;
    return after && after->start < end ? after->target : NULL;
}

struct span *range_index_find(struct range_index *index, uint64_t address)
{
    struct span *span = index->last_hit;
    if (span && address - span->start < span->size)
        return span;
    span = range_index_first(index, address, address + 1);
    if (span)
        index->last_hit = span;
    return span;
}

static void insert(struct range_entry *entries, size_t *count, size_t at, struct range_entry entry)
{
    memmove(entries + at + 1, entries + at, (*count - at) * sizeof *entries);
    entries[at] = entry;
    ++*count;
}

static void erase(struct range_entry *entries, size_t *count, size_t at)
{
    --*count;
    memmove(entries + at, entries + at + 1, (*count - at) * sizeof *entries);
}

static bool add_block(struct range_index *index, size_t at, const struct range_entry *spans,
                      size_t count)
{
    struct range_entry *blocks = realloc(index->blocks, (index->block_count + 1) * sizeof *blocks);
    if (blocks)
        index->blocks = blocks;
    struct block *block = blocks ? malloc(sizeof *block) : NULL;
    if (!block)
        return false;
    block->count = count;
    memcpy(block->spans, spans, count * sizeof *spans);
    insert(blocks, &index->block_count, at, (struct range_entry){spans->start, block});
    return true;
}

bool range_index_add(struct range_index *index, struct span *span)
{
    uint64_t end = span->start + span->size;
    struct range_entry entry = {span->start, span};
    if (end <= span->start || range_index_first(index, span->start, end))
        return false;
    if (!index->block_count)
        return add_block(index, 0, &entry, 1);
    struct place place = locate(index, span->start);
    struct block *block = block_at(index, place.block);
    if (block->count == BLOCK_ENTRIES) {
        if (!add_block(index, place.block + 1, block->spans + BLOCK_ENTRIES / 2, BLOCK_ENTRIES / 2))
            return false;
        block->count = BLOCK_ENTRIES / 2;
        place = locate(index, span->start);
        block = block_at(index, place.block);
    }
    insert(block->spans, &block->count, place.slot, entry);
    index->blocks[place.block].start = block->spans[0].start;
    return true;
}

void range_index_remove(struct range_index *index, struct span *span)
{
    if (!index->block_count)
        return;
    struct place place = locate(index, span->start);
    struct block *block = block_at(index, place.block);
    if (!place.slot || block->spans[place.slot - 1].target != span)
        return;
    index->last_hit = NULL;
    erase(block->spans, &block->count, place.slot - 1);
    index->blocks[place.block].start = block->spans[0].start;
    if (!block->count) {
        free(block);
        erase(index->blocks, &index->block_count, place.block);
    }
    if (!index->block_count) {
        free(index->blocks);
        index->blocks = NULL;
    }
}
