// An ordered set of spans that do not overlap. All zeros is an empty index. No locking.
// The caller owns each span, usually as the first member of its own record.
//
// It is a sorted array of sorted blocks. A search reads a few cache lines and one record, where a
// binary tree of 100,000 spans would miss the cache at most of its levels.
#pragma once
#include <stdbool.h>

#include "base/numbers.h"

struct range_index {
    uint64_t *starts; // each block's lowest
    struct block **blocks;
    struct series *series; // one for each block
    size_t block_count;
    struct slab *slabs; // they hold the blocks, and stay until the index is empty
    struct block *spare;
    struct span *last_hit;
    struct span last_tagged; // the part of a span whose tag was last read, and that tag
    uint32_t last_tag;
};

// False if the span is empty, wraps around or overlaps another, or if memory ran out.
bool range_index_add(struct range_index *index, struct span *span);

void range_index_remove(struct range_index *index, struct span *span);

// A span may have a tag, which is zero at first. Reading it touches no record, so it stays quick
// when the records outgrow the cache.
void range_index_set_tag(struct range_index *index, const struct span *span, uint32_t tag);

// The tag of the span that holds all of the range, within its first 4 GiB; else zero. A write.
uint32_t range_index_tag(struct range_index *index, uint64_t start, uint64_t size);

// The span that holds the address, or NULL. It updates `last_hit`, so it is a write.
struct span *range_index_find(struct range_index *index, uint64_t address);

// The lowest span that overlaps [start, end), or NULL.
struct span *range_index_first(const struct range_index *index, uint64_t start, uint64_t end);
