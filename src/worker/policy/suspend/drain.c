#include "worker/policy/suspend/drain.h"

#include "protocol/account.h"
#include "worker/core/status.h"

#define DRAIN_NS (5 * NS_PER_S)
#define IDLE_DRAIN_NS (250 * NS_PER_MS) // on a contested GPU even an event takes a while
#define POLL_US 200

struct attempt attempt_begin(bool gives_way)
{
    return (struct attempt){clock_ns() + (gives_way ? IDLE_DRAIN_NS : DRAIN_NS), gives_way, 0};
}

static bool must_give_way(const struct attempt *attempt)
{
    return attempt->gives_way && (gate_has_waiters() || own_account->swap.uses_open);
}

static bool keeps_waiting(const struct attempt *attempt)
{
    usleep(POLL_US);
    return clock_ns() < attempt->deadline && !must_give_way(attempt);
}

// An event of the whole context also covers streams that were destroyed or belong to other threads.
static CUresult drain_context(CUcontext context, CUdevice device, void *argument)
{
    struct attempt *attempt = argument;
    const struct driver *cuda = native_driver;
    CUevent event;
    CUresult result = cuda->cuCtxPushCurrent_v2(context);
    if (result)
        return result;
    attempt->devices |= 1U << device % SUSPENSION_GPU_LIMIT;
    if (!(result = cuda->cuEventCreate(&event, CU_EVENT_DISABLE_TIMING))) {
        result = cuda->cuCtxRecordEvent(context, event);
        if (!result)
            do
                result = cuda->cuEventQuery(event);
            while (result == CUDA_ERROR_NOT_READY && keeps_waiting(attempt));
        cuda->cuEventDestroy_v2(event);
    }
    cuda->cuCtxPopCurrent_v2(&context);
    return result;
}

enum blocker drain(struct attempt *attempt, enum admission admission)
{
    if (object_counts[HANDLE_capture])
        return BLOCKER_CAPTURE;
    gate_set(admission);
    while (!gate_is_clear())
        if (!keeps_waiting(attempt))
            return BLOCKER_CALL;
    if (object_counts[HANDLE_capture] || status->faulted)
        return status->faulted ? BLOCKER_FAULT : BLOCKER_CAPTURE;
    attempt->devices = 0;
    contexts_hold();
    CUresult result = contexts_visit(UINT32_MAX, drain_context, attempt);
    contexts_release();
    if (result == CUDA_ERROR_NOT_READY)
        return BLOCKER_WORK;
    if (result)
        return result == CUDA_ERROR_NOT_SUPPORTED ? BLOCKER_OLD_DRIVER : BLOCKER_FAULT;
    return must_give_way(attempt) ? BLOCKER_CALL : BLOCKER_NONE;
}

void gate_reopen(void)
{
    gate_set(swapped_bytes(&own_account->swap) ? ADMITS_PASSIVE : ADMITS_ALL);
}
