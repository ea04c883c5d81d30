// This side's copy of the host memory that the worker has mapped, by the program's addresses.
#pragma once
#include "base/range_index.h"
#include "coherence/changes.h"

struct region {
    struct span span; // whole pages
    uint8_t *bytes;
    uint8_t *baseline; // once it is coherent
    struct span used;  // the rest of its pages is other data of the program's, which never crosses
    struct span
        copied;     // covers what explicit copies have used; the server's copy is zeros elsewhere
    uint64_t alias; // of the first used byte, while only that is registered
    bool to_expose;
};

extern struct range_index regions;
extern struct range_index coherent_regions;

// Whether a span from the peer is not empty and does not wrap around.
static inline bool span_is_sound(struct span span)
{
    return span_end(span) > span.start;
}

// Cuts `rest` up to the end of the first region of the index that overlaps it. Returns that region
// with the overlap in `part`, or NULL.
struct region *region_next(const struct range_index *index, struct span *rest, struct span *part);

static inline struct region *region_find(uint64_t address)
{
    return (struct region *)range_index_find(&regions, address);
}

static inline uint8_t *region_at(const struct region *region, uint64_t address)
{
    return region->bytes + (address - region->span.start);
}

static inline struct replica region_replica(const struct region *region)
{
    return (struct replica){region->span.start, region->bytes, region->baseline};
}

// The fence at the address; NULL if its context has ended meanwhile.
_Atomic uint32_t *region_fence(uint64_t address);

// Maps the pages from a file. Returns the region, or NULL.
struct region *region_add(struct span pages, int file, uint64_t offset);

// The pages stay mapped for as long as a bulk transfer may use them.
void regions_remove(struct span pages);

// Makes the baseline, unless there is one: a copy of what was copied, and zeros around it.
void region_expose(struct region *region);
