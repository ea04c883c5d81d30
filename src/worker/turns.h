// Compute shares: holds back launches outside the tenant's turn, and tells the manager when the
// work has drained. A thread of its own watches that work while a GPU is contested.
#pragma once
#include "wire/own_account.h"
#include "worker/turns_work.h"

// Puts the layer over the driver's table.
void turns_install(void);

// The rest is for the layer's own functions.

// That of the thread's current context, or null until it has launched there.
extern _Thread_local struct workload *turns_current;

static inline bool turns_are_free(void)
{
    return !atomic_load_explicit(&own_account->turns.ruled, memory_order_relaxed) &&
           turns_current && atomic_load_explicit(&turns_current->unmarked, memory_order_relaxed);
}

struct admission {
    struct workload *workload; // null if the launch goes unwatched
    struct pace_launch launch;
};

// These go round a launch, unless turns_are_free. The first waits for the turn.
struct admission turns_enter(CUstream stream, uint64_t kind);
void turns_leave(const struct admission *admission);

// A capture is counted from before it may begin until after it has ended.
void turns_count_captures(int change);

// These go round a call that may end a context. Between them no event of this layer exists.
void turns_pause(void);
void turns_resume(void);

// While paused: this context has ended, or if it is null, those of this device.
void turns_forget(CUcontext context, CUdevice device);
