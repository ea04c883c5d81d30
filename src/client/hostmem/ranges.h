// The one record of each range of host memory that the worker has mapped, and of who uses it.
//
// A range is whole pages of a file, which the program has in one of three ways:
// - *shared*: it maps the file itself, as it does for pinned memory;
// - *moved*: its own pages have been moved into the file, for as long as they are registered;
// - *mirrored*: its pages are still its own, and changes are copied to and from the file.
#pragma once
#include "base/range_index.h"
#include "client/hostmem/page_moves.h"
#include "client/state/contexts.h"
#include "protocol/private_calls.h"

enum use {
    USE_OWNER,  // pinned or registered memory, or a variable
    USE_LOAN,   // pageable memory that a graph copies
    USE_LAUNCH, // the same, while that graph may be running
    USE_COUNT
};

struct host_range {
    struct span pages;
    struct backing backing; // it has no view if the range is shared
    uint8_t *baseline;      // if the range is mirrored
    uint64_t alias;         // the worker's other address for it, or zero
    bool is_at_home;        // the worker has it at the program's address
    bool is_new;            // and so its file is blank
    unsigned users[USE_COUNT];
};

// Changing either index takes both locks, in this order; reading takes either. The layout lock is
// recursive, and is held over calls that wait for no work. Callbacks need the content lock, which
// also guards the bytes of mirrored ranges, so that is never held over a call.
extern pthread_mutex_t layout_lock;
extern pthread_mutex_t content_lock;
extern struct range_index host_ranges;
extern struct range_index mirrored_ranges;
extern _Atomic unsigned mirrored_count;

static inline struct host_range *range_first(const struct range_index *index, struct span span)
{
    return span.size ? (struct host_range *)range_index_first(index, span.start, span_end(span))
                     : NULL;
}

// Everything below takes the locks that it needs.

// What to map where the pages have no range yet.
struct source {
    int file;        // or -1 to mirror them
    uint64_t offset; // of the first page that is held
    enum placement placement;
    bool may_be_at_alias; // if its home is not free
};

// Counts a use of the pages, after adding the ranges that are missing.
CUresult ranges_hold(struct span pages, enum use use, struct source source);

// Ranges that nobody uses go, and moved pages that nobody owns are moved out.
void ranges_release(struct span pages, enum use use);

// Moves the mirrored ranges among the pages, if they may be and can be. False if any is left.
bool ranges_move_in(struct span pages, bool may_move);

// Makes the moved ranges among the pages mirrored.
void ranges_move_out(struct span pages);

// The worker's address for bytes that are held, at their home or at an alias; zero if it has none.
uint64_t ranges_worker_address(struct span bytes, bool at_alias);

// cuMemHostUnregister in the worker, in the context that registered the memory.
CUresult worker_unregister(struct context *context, uint64_t start);
