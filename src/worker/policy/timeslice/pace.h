// How much work one context may have in flight in a contested turn. Launches are gathered into
// batches, whose ends the caller marks and watches. From their times it learns what each kind of
// launch costs. It reads no clock, calls no driver and takes no lock.
#pragma once
#include <stdbool.h>

#include "base/clock.h"

#define PACE_AHEAD_NS (3 * NS_PER_MS) // enough to keep the GPU fed
#define PACE_STALL_NS (300 * NS_PER_MS)
#define PACE_BATCH_LAUNCHES 48
#define PACE_BATCH_LIMIT 1024
#define PACE_KINDS 4096

struct pace_launch {
    uint64_t kind; // a hash of the kernel or graph, and of its size
    int64_t cost;
};

struct pace_batch {
    struct pace_batch *next;
    void *mark; // the caller's
    int64_t cost;
    unsigned count;
    struct pace_launch launches[PACE_BATCH_LAUNCHES];
};

// All zeros is an idle context of which nothing is known.
struct pace {
    struct pace_batch *oldest;
    struct pace_batch *newest;
    unsigned batch_count;
    struct pace_batch open; // launches that no mark follows yet
    bool has_unknown_work;  // launched unwatched, so that the next time teaches nothing
    int64_t cost;           // of all that is admitted and not finished
    int64_t since;          // the last sign of progress
    uint64_t stalls;        // since then
    uint64_t passes;        // launches that the last stall lets through
    struct pace_launch known[PACE_KINDS];
};

// Whether a launch may go now, and if so fills in its cost. Work that makes no progress may be
// waiting for a later launch, so each stall lets twice as many through as the one before.
bool pace_admit(struct pace *pace, struct pace_launch *launch, int64_t now);

// Follows each admission, once the driver has the launch. Returns whether a mark is due.
bool pace_add(struct pace *pace, struct pace_launch launch);

// Closes the open batch. False if there are too many, or there is no memory.
bool pace_mark(struct pace *pace, void *mark);

// The oldest `count` batches have finished.
void pace_finish(struct pace *pace, unsigned count, int64_t now);

// Drops all batches, and keeps what was learnt.
void pace_forget(struct pace *pace);
