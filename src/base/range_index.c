#include "base/range_index.h"

#include <stdalign.h>
#include <stdlib.h>

#define BLOCK_SPANS 64
#define LARGEST_SLAB_BLOCKS 32

struct summary {
    uint32_t size; // saturated
    uint32_t tag;
};

// A block's spans that have one tag, in half the bytes: 100,000 of them fit a core's cache.
struct digest {
    uint32_t tag;
    uint32_t offsets[BLOCK_SPANS]; // from the block's lowest start; saturated
    uint32_t sizes[BLOCK_SPANS];   // zero for the spans that it leaves out
};

// Never empty while in use. A search reads the parts in this order, and stops as early as it can.
struct block {
    alignas(CACHE_LINE) struct digest digest;
    struct block *next_spare;
    size_t count;
    uint64_t starts[BLOCK_SPANS];
    struct summary summaries[BLOCK_SPANS];
    struct span *spans[BLOCK_SPANS];
};

// A block's first spans, as far as they are alike and evenly spaced. Most large sets of spans are
// made so, and then a tag is found without reading the block.
struct series {
    uint32_t length; // from the first one's start to the last one's end
    uint32_t stride;
    struct summary each;
};

// Among the records on the heap, each block would have a page of its own, and would miss the TLB.
struct slab {
    struct slab *next;
    struct block blocks[];
};

// The position after the last span that starts at or before some address.
struct place {
    size_t number;
    struct block *block;
    size_t slot; // zero only if there is no such span
};

#define OPEN_GAP(array, count, at)                                                                 \
    memmove((array) + (at) + 1, (array) + (at), ((count) - (at)) * sizeof(__typeof__(*(array))))
#define CLOSE_GAP(array, count, at)                                                                \
    memmove((array) + (at), (array) + (at) + 1, ((count) - (at)-1) * sizeof(__typeof__(*(array))))

static size_t count_up_to(const uint64_t *starts, size_t count, uint64_t address)
{
    size_t low = 0;
    for (; count > 1; count -= count / 2)
        low += starts[low + count / 2] <= address ? count / 2 : 0;
    return low + (count && starts[low] <= address);
}

// A search's reads depend on each other, so their lines are all requested first.
static inline void prefetch(const void *bytes, size_t size)
{
    for (size_t at = 0; at < size; at += CACHE_LINE)
        __builtin_prefetch((const char *)bytes + at);
}

// For these two, the index must have a block.
static size_t block_number(const struct range_index *index, uint64_t address)
{
    return max_u64(count_up_to(index->starts, index->block_count, address), 1) - 1;
}

static struct place locate(const struct range_index *index, uint64_t address)
{
    size_t number = block_number(index, address);
    struct block *block = index->blocks[number];
    prefetch(block->starts, sizeof block->starts);
    return (struct place){number, block, count_up_to(block->starts, block->count, address)};
}

static void make_digest(struct block *block)
{
    struct digest *digest = &block->digest;
    digest->tag = 0;
    for (size_t i = 0; i < BLOCK_SPANS; i++) {
        uint64_t offset = i < block->count ? block->starts[i] - block->starts[0] : UINT32_MAX;
        struct summary summary = offset < UINT32_MAX ? block->summaries[i] : (struct summary){0};
        if (!digest->tag)
            digest->tag = summary.tag;
        digest->offsets[i] = (uint32_t)min_u64(offset, UINT32_MAX);
        digest->sizes[i] = summary.tag && summary.tag == digest->tag ? summary.size : 0;
    }
}

static struct series series_of(const struct block *block)
{
    const struct digest *digest = &block->digest;
    struct series series = {.stride = digest->offsets[1], .each = {digest->sizes[0], digest->tag}};
    for (uint64_t i = 0; series.each.size && i < block->count; i++) {
        if (digest->offsets[i] != i * series.stride || digest->sizes[i] != series.each.size)
            break;
        series.length = (uint32_t)min_u64(i * series.stride + series.each.size, UINT32_MAX);
    }
    return series;
}

// Brings all that is derived from a block up to date.
static void refresh(struct range_index *index, size_t number)
{
    struct block *block = index->blocks[number];
    if (block->count)
        index->starts[number] = block->starts[0];
    make_digest(block);
    index->series[number] = series_of(block);
}

struct span *range_index_first(const struct range_index *index, uint64_t start, uint64_t end)
{
    if (!index->block_count || start >= end)
        return NULL;
    struct place place = locate(index, start);
    struct span *before = place.slot ? place.block->spans[place.slot - 1] : NULL;
    if (before && start - before->start < before->size)
        return before;
    if (place.slot == place.block->count) {
        if (place.number + 1 == index->block_count)
            return NULL;
        place = (struct place){.block = index->blocks[place.number + 1]};
    }
    return place.block->starts[place.slot] < end ? place.block->spans[place.slot] : NULL;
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

// These make the span at the address the last tagged one, or return false.
static bool tag_from_series(struct range_index *index, size_t number, uint64_t address)
{
    const struct series *series = &index->series[number];
    uint64_t offset = address - index->starts[number];
    if (offset >= series->length)
        return false;
    index->last_tagged =
        (struct span){address - (uint32_t)offset % series->stride, series->each.size};
    index->last_tag = series->each.tag;
    return true;
}

static bool tag_from_digest(struct range_index *index, size_t number, uint64_t address)
{
    const struct digest *digest = &index->blocks[number]->digest;
    prefetch(digest, sizeof *digest);
    uint64_t offset = address - index->starts[number];
    size_t slot = 0;
    for (size_t step = BLOCK_SPANS / 2; step; step /= 2)
        slot += digest->offsets[slot + step] <= offset ? step : 0;
    if (offset - digest->offsets[slot] >= digest->sizes[slot])
        return false;
    index->last_tagged =
        (struct span){index->starts[number] + digest->offsets[slot], digest->sizes[slot]};
    index->last_tag = digest->tag;
    return true;
}

static bool tag_from_summary(struct range_index *index, uint64_t address)
{
    struct place place = locate(index, address);
    if (!place.slot)
        return false;
    struct summary summary = place.block->summaries[place.slot - 1];
    index->last_tagged = (struct span){place.block->starts[place.slot - 1], summary.size};
    index->last_tag = summary.tag;
    return true;
}

static bool find_tag(struct range_index *index, uint64_t address)
{
    if (!index->block_count)
        return false;
    size_t number = block_number(index, address);
    return tag_from_series(index, number, address) || tag_from_digest(index, number, address) ||
           tag_from_summary(index, address);
}

uint32_t range_index_tag(struct range_index *index, uint64_t start, uint64_t size)
{
    struct span *span = &index->last_tagged;
    if (start - span->start >= span->size && !find_tag(index, start))
        return 0;
    uint64_t offset = start - span->start;
    return offset < span->size && size <= span->size - offset ? index->last_tag : 0;
}

// The span's own place; its block is null if it is not in the index.
static struct place place_of(const struct range_index *index, const struct span *span)
{
    struct place place = index->block_count ? locate(index, span->start) : (struct place){0};
    return place.slot && place.block->spans[--place.slot] == span ? place : (struct place){0};
}

void range_index_set_tag(struct range_index *index, const struct span *span, uint32_t tag)
{
    struct place place = place_of(index, span);
    if (!place.block)
        return;
    place.block->summaries[place.slot].tag = tag;
    refresh(index, place.number);
    index->last_tagged.size = 0;
}

static bool add_slab(struct range_index *index)
{
    size_t count = min_u64(index->block_count + 1, LARGEST_SLAB_BLOCKS);
    struct slab *slab = aligned_alloc(CACHE_LINE, sizeof *slab + count * sizeof(struct block));
    if (!slab)
        return false;
    slab->next = index->slabs;
    index->slabs = slab;
    for (size_t i = 0; i < count; i++) {
        slab->blocks[i].next_spare = index->spare;
        index->spare = &slab->blocks[i];
    }
    return true;
}

// The new block is empty, and is to be filled at once.
static struct block *add_block(struct range_index *index, size_t number)
{
    uint64_t *starts = realloc(index->starts, (index->block_count + 1) * sizeof *starts);
    if (starts)
        index->starts = starts;
    struct block **blocks = realloc(index->blocks, (index->block_count + 1) * sizeof(void *));
    if (blocks)
        index->blocks = blocks;
    struct series *series = realloc(index->series, (index->block_count + 1) * sizeof *series);
    if (series)
        index->series = series;
    if (!starts || !blocks || !series || (!index->spare && !add_slab(index)))
        return NULL;
    struct block *block = index->spare;
    index->spare = block->next_spare;
    OPEN_GAP(starts, index->block_count, number);
    OPEN_GAP(blocks, index->block_count, number);
    OPEN_GAP(series, index->block_count, number);
    index->block_count++;
    block->count = 0;
    return blocks[number] = block;
}

// Addresses mostly rise, so a span beyond the last starts a block and leaves the old one full.
static bool split(struct range_index *index, struct place *place)
{
    struct block *old = place->block;
    struct block *upper = add_block(index, place->number + 1);
    if (!upper)
        return false;
    bool at_end = place->slot == BLOCK_SPANS && place->number + 2 == index->block_count;
    old->count = at_end ? BLOCK_SPANS : BLOCK_SPANS / 2;
    for (size_t i = old->count; i < BLOCK_SPANS; i++, upper->count++) {
        upper->starts[upper->count] = old->starts[i];
        upper->summaries[upper->count] = old->summaries[i];
        upper->spans[upper->count] = old->spans[i];
    }
    refresh(index, place->number);
    refresh(index, place->number + 1);
    if (place->slot >= old->count)
        *place = (struct place){place->number + 1, upper, place->slot - old->count};
    return true;
}

bool range_index_add(struct range_index *index, struct span *span)
{
    uint64_t end = span->start + span->size;
    if (end <= span->start || range_index_first(index, span->start, end))
        return false;
    struct place place = index->block_count ? locate(index, span->start)
                                            : (struct place){.block = add_block(index, 0)};
    if (!place.block || (place.block->count == BLOCK_SPANS && !split(index, &place)))
        return false;
    struct block *block = place.block;
    OPEN_GAP(block->starts, block->count, place.slot);
    OPEN_GAP(block->summaries, block->count, place.slot);
    OPEN_GAP(block->spans, block->count, place.slot);
    block->count++;
    block->starts[place.slot] = span->start;
    block->summaries[place.slot] = (struct summary){(uint32_t)min_u64(span->size, UINT32_MAX), 0};
    block->spans[place.slot] = span;
    refresh(index, place.number);
    return true;
}

void range_index_remove(struct range_index *index, struct span *span)
{
    struct place place = place_of(index, span);
    struct block *block = place.block;
    if (!block)
        return;
    index->last_hit = NULL;
    index->last_tagged.size = 0;
    CLOSE_GAP(block->starts, block->count, place.slot);
    CLOSE_GAP(block->summaries, block->count, place.slot);
    CLOSE_GAP(block->spans, block->count, place.slot);
    block->count--;
    refresh(index, place.number);
    if (block->count)
        return;
    block->next_spare = index->spare;
    index->spare = block;
    CLOSE_GAP(index->starts, index->block_count, place.number);
    CLOSE_GAP(index->blocks, index->block_count, place.number);
    CLOSE_GAP(index->series, index->block_count, place.number);
    if (--index->block_count)
        return;
    for (struct slab *slab; (slab = index->slabs); free(slab))
        index->slabs = slab->next;
    free(index->starts);
    free(index->blocks);
    free(index->series);
    *index = (struct range_index){0};
}
