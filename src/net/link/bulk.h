// The bulk subflows. Each has a thread that moves its share of the pieces in both directions.
#pragma once
#include "net/link/reconnector.h"

struct bulk_subflow {
    struct line line;
    struct wakeup wakeup;
    // FRAME_DIAL's value plus one, or 0. At the far end the subflow sets it while it needs a
    // connection; at the near end the owner sets it, and the subflow takes it.
    _Atomic uint64_t request;
    struct link_state *link_state;
    unsigned number;
};

// Starts zeroed.
struct bulk {
    atomic_bool needed;
    unsigned started;
    struct bulk_subflow subflows[LINK_SUBFLOW_LIMIT - 1]; // from subflow 1
};

// Starts the threads, once. The options must have been agreed.
void bulk_start(struct bulk *bulk, struct link_state *link_state);

// Wakes the subflows that carry the pieces from `first` to before `end`.
void bulk_wake(struct bulk *bulk, uint64_t first, uint64_t end);

// After the threads have ended.
void bulk_close(struct bulk *bulk);
