// Compute shares: holds back work outside the tenant's turn, and tells the manager when the work
// has drained. A thread of its own watches that work while a GPU is contested.
#pragma once
#include "protocol/account.h"
#include "protocol/shapes.h"
#include "worker/policy/timeslice/work.h"

void timeslice_start(void);

// The rest are the hooks that policies.rules names.

struct timeslice_call {
    struct workload *workload; // null if the work goes unwatched
    struct pace_launch launch;
};

// That of the thread's current context, or null until it has launched there.
extern _Thread_local struct workload *timeslice_current;

void timeslice_await(struct timeslice_call *call, CUstream stream, const void *thing,
                     uint64_t size);
void timeslice_note_work(const struct timeslice_call *call);

// Waits for the turn. Launches of one `thing` that are within a factor of two in size are taken to
// cost the same.
static inline CUresult timeslice_enter(struct timeslice_call *call, CUstream stream,
                                       const void *thing, uint64_t size)
{
    call->workload = NULL;
    if (atomic_load_explicit(&own_account->turns.ruled, memory_order_relaxed) ||
        !timeslice_current ||
        !atomic_load_explicit(&timeslice_current->unmarked, memory_order_relaxed))
        timeslice_await(call, stream, thing, size);
    return CUDA_SUCCESS;
}

static inline CUresult timeslice_leave(const struct timeslice_call *call, CUresult result)
{
    if (call->workload)
        timeslice_note_work(call);
    return result;
}

// A copy to or from the host uses the bus and not the GPU's time, so it needs no turn.
CUresult timeslice_enter_copies(struct timeslice_call *call, CUstream stream, const CUdeviceptr *to,
                                const CUdeviceptr *from, const size_t *sizes, size_t count);
CUresult timeslice_enter_box(struct timeslice_call *call, CUstream stream,
                             const CUDA_MEMCPY3D_PEER *box);

static inline CUresult timeslice_change_context(void)
{
    timeslice_current = NULL;
    return CUDA_SUCCESS;
}

// A capture is counted from before it may begin until after it has ended.
CUresult timeslice_expect_capture(struct timeslice_call *call);
CUresult timeslice_settle_capture(struct timeslice_call *call, CUresult result);

// These go round a call that may end a context. Between them no event of this policy exists.
CUresult timeslice_pause(struct timeslice_call *call);
CUresult timeslice_resume(struct timeslice_call *call, CUresult result);
