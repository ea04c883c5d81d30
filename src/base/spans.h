#pragma once
#include <stdbool.h>

#include "base/numbers.h"

#define ALL_ADDRESSES ((struct span){0, UINT64_MAX})

static inline uint64_t span_end(struct span span)
{
    return span.start + span.size;
}

static inline bool span_holds(struct span span, uint64_t address)
{
    return address - span.start < span.size;
}

static inline bool span_covers(struct span whole, struct span part)
{
    return span_holds(whole, part.start) && part.size <= span_end(whole) - part.start;
}

static inline bool spans_overlap(struct span a, struct span b)
{
    return a.start < span_end(b) && b.start < span_end(a);
}

static inline struct span span_between(uint64_t start, uint64_t end)
{
    return (struct span){start, end - start};
}

// What is left of the span after `part`.
static inline struct span span_after(struct span span, struct span part)
{
    return span_between(span_end(part), span_end(span));
}

// Empty if they do not overlap.
static inline struct span span_intersection(struct span a, struct span b)
{
    uint64_t start = max_u64(a.start, b.start);
    return span_between(start, max_u64(min_u64(span_end(a), span_end(b)), start));
}

// The smallest span that covers both. An empty one counts for nothing.
static inline struct span span_union(struct span a, struct span b)
{
    if (!a.size || !b.size)
        return a.size ? a : b;
    return span_between(min_u64(a.start, b.start), max_u64(span_end(a), span_end(b)));
}
