// The bulk strands. Each has a thread that moves its share of the pieces in both directions.
#pragma once
#include "link/line.h"

struct bulk_strand {
    struct line line;
    struct bell bell;
    // FRAME_DIAL's value plus one, or 0. At the far end the strand sets it while it needs a
    // connection; at the near end the owner sets it, and the strand takes it.
    _Atomic uint64_t request;
    struct hub *hub;
    unsigned number;
};

// Starts zeroed.
struct bulk {
    atomic_bool needed;
    unsigned started;
    struct bulk_strand strands[LINK_STRAND_LIMIT - 1]; // from strand 1
};

// Starts the threads, once. The options must have been agreed.
void bulk_start(struct bulk *bulk, struct hub *hub);

// Wakes the strands that carry the pieces from `first` to before `end`.
void bulk_wake(struct bulk *bulk, uint64_t first, uint64_t end);

// After the threads have ended.
void bulk_close(struct bulk *bulk);
