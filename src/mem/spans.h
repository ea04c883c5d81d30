#pragma once
#include <stdbool.h>

#include "base/numbers.h"

#define ALL_ADDRESSES ((struct span){0, UINT64_MAX})

static inline bool span_holds(struct span span, uint64_t address)
{
    return address - span.start < span.size;
}

static inline bool spans_overlap(struct span a, struct span b)
{
    return a.start < span_end(b) && b.start < span_end(a);
}

static inline struct span span_between(uint64_t start, uint64_t end)
{
    return (struct span){start, end - start};
}

// The spans must overlap.
static inline struct span span_intersection(struct span a, struct span b)
{
    return span_between(larger(a.start, b.start), smaller(span_end(a), span_end(b)));
}

static inline struct span span_union(struct span a, struct span b)
{
    return span_between(smaller(a.start, b.start), larger(span_end(a), span_end(b)));
}
