#pragma once
#include <stdatomic.h>

#include "object.h"
#include "work.h"

// What the processes that share an event all map: how often it was recorded, and reached.
struct event_counts {
    _Atomic uint64_t recorded;
    _Atomic uint64_t reached;
};

struct CUevent_st {
    struct object object;
    CUcontext context;
    unsigned flags;
    struct position recorded;
    uint64_t record_id;
    int64_t reached_ns;
    struct event_counts *shared; // for an interprocess event
    uint64_t shared_offset;      // in the arena
    // Set when the last record was captured.
    CUgraph capture;
    uint64_t capture_id;
    struct node_set *capture_tails;
};

extern struct object_kind event_kind;

CUevent event_new(CUcontext context, unsigned flags);

// Queues a record or a wait, as a graph's event nodes do.
void event_queue_record(CUevent event, CUstream stream);
void event_queue_wait(CUevent event, CUstream stream);
