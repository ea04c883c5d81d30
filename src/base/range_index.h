// An ordered set of spans that do not overlap. All zeros is an empty index. No locking.
// The caller owns each span, usually as the first member of its own record.
//
// It is a sorted array of sorted blocks. A search reads a few cache lines and one record, where a
// binary tree of 100,000 spans would miss the cache at most of its levels.
#pragma once
#include <stdbool.h>

#include "base/numbers.h"

struct range_index {
    struct range_entry *blocks; // each block's lowest start, and the block
    size_t block_count;
    struct span *last_hit;
};

// False if the span is empty, wraps around or overlaps another, or if memory ran out.
bool range_index_add(struct range_index *index, struct span *span);

void range_index_remove(struct range_index *index, struct span *span);

// The span that holds the address, or NULL. It updates `last_hit`, so it is a write.
struct span *range_index_find(struct range_index *index, uint64_t address);

// The lowest span that overlaps [start, end), or NULL.
struct span *range_index_first(const struct range_index *index, uint64_t start, uint64_t end);
