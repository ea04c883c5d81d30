// This side's copy of the host memory that the worker has mapped, by the worker's addresses.
#pragma once
#include "base/range_index.h"
#include "base/spans.h"

struct region {
    struct span span; // whole pages
    uint8_t *bytes;
    uint8_t *twin;      // once it is exposed
    struct span copied; // covers what explicit copies have used; the far copy is zeros elsewhere
    bool sealed;
    bool to_expose;
};

extern struct range_index regions;
extern struct range_index exposed_regions;
extern uint64_t region_bytes; // all that is mapped

// Whether a span from the peer is not empty and does not wrap around.
static inline bool span_is_sound(struct span span)
{
    return span_end(span) > span.start;
}

// The first region of the index that overlaps the span, and the overlap in `part`; or NULL.
struct region *region_first(const struct range_index *index, struct span span, struct span *part);

// What is left of the span after `part`.
static inline struct span span_after(struct span span, struct span part)
{
    return (struct span){span_end(part), span_end(span) - span_end(part)};
}

static inline uint8_t *region_at(const struct region *region, uint64_t address)
{
    return region->bytes + (address - region->span.start);
}

// The fence at the address; NULL if its context has ended meanwhile.
_Atomic uint32_t *region_fence(uint64_t address);

// Maps pages of a file, which get their address later. Returns them, or NULL.
uint8_t *region_map(uint64_t token, int file, struct span pages);

// An address of zero drops them.
void region_place(uint64_t token, uint64_t address);

// The pages stay mapped for as long as a bulk transfer may use them.
void regions_remove(struct span pages);

// Makes the twin: a copy of what was copied, and zeros around it.
void region_expose(struct region *region);
