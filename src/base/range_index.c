#include "base/range_index.h"

#include <search.h>

// Overlapping spans compare equal, which turns libc's tree into an interval lookup.
static int compare(const void *left, const void *right)
{
    const struct span *a = left;
    const struct span *b = right;
    if (a->start < b->start)
        return b->start - a->start >= a->size ? -1 : 0;
    return a->start - b->start >= b->size;
}

static struct span *any_overlap(const struct range_index *index, struct span wanted)
{
    struct span **node = tfind(&wanted, &index->root, compare);
    return node ? *node : NULL;
}

bool range_index_add(struct range_index *index, struct span *span)
{
    if (span->start + span->size <= span->start)
        return false;
    struct span **node = tsearch(span, &index->root, compare);
    return node && *node == span;
}

void range_index_remove(struct range_index *index, struct span *span)
{
    if (index->last_hit == span)
        index->last_hit = NULL;
    tdelete(span, &index->root, compare);
}

struct span *range_index_find(struct range_index *index, uint64_t address)
{
    struct span *span = index->last_hit;
    if (span && address - span->start < span->size)
        return span;
    span = any_overlap(index, (struct span){address, 1});
    if (span)
        index->last_hit = span;
    return span;
}

struct span *range_index_first(const struct range_index *index, uint64_t start, uint64_t end)
{
    struct span *first = NULL;
    while (start < end) {
        struct span *found = any_overlap(index, (struct span){start, end - start});
        if (!found)
            break;
        first = found;
        end = found->start;
    }
    return first;
}
