// The work that each context has on its GPU, as events show it. The caller holds one lock over all
// of these. They call the driver only about a context that has been given work.
#pragma once
#include <stdatomic.h>

#include "worker/core/driver.h"
#include "worker/policy/timeslice/load.h"
#include "worker/policy/timeslice/pace.h"

#define SPARE_EVENTS 16

// Never freed.
struct workload {
    struct workload *next;
    CUcontext context; // null once it has ended
    CUdevice device;
    unsigned gpu;          // its place in the account
    atomic_bool unmarked;  // it was given work after its newest event
    bool watched;          // its launches are paced and reported
    unsigned held;         // launches at the gate
    unsigned entering;     // launches that were admitted, and are still in the driver
    int64_t last_activity; // a launch, or the end of some work
    struct pace pace;
    struct load load;
    unsigned spare_count;
    CUevent spares[SPARE_EVENTS];
};

extern struct workload *workloads;

struct workload *workload_find(CUcontext context);

// Null if it is no context, or there is no memory.
struct workload *workload_add(CUcontext context, CUuuid *uuid);

// Puts an event behind all its work. That would invalidate any capture that is open.
void workload_mark(struct workload *workload, int64_t now);

// Returns whether some work has finished. Only for a thread in the relaxed capture mode.
bool workload_poll(struct workload *workload, int64_t now);

// Destroys its events. Whatever they stood for counts as unmarked again.
void workload_unwatch(struct workload *workload);

static inline bool workload_is_drained(const struct workload *workload)
{
    return !workload->entering && !workload->unmarked && !workload->pace.oldest;
}
