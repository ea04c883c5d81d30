#include "worker/policy/timeslice/work.h"

#include <stdlib.h>

#include "base/log.h"

struct workload *workloads;

static const struct driver *const cuda = &driver_tables[LAYER_NATIVE][false];

struct workload *workload_find(CUcontext context)
{
    struct workload *workload = workloads;
    while (workload && workload->context != context)
        workload = workload->next;
    return workload;
}

static void leave_context(void)
{
    CUcontext left;
    cuda->cuCtxPopCurrent_v2(&left);
}

static struct workload *vacant_workload(void)
{
    for (struct workload *workload = workloads; workload; workload = workload->next)
        if (!workload->context && !workload->held && !workload->entering)
            return workload;
    struct workload *workload = calloc(1, sizeof *workload);
    if (workload) {
        workload->next = workloads;
        workloads = workload;
    }
    return workload;
}

struct workload *workload_add(CUcontext context, CUuuid *uuid)
{
    if (cuda->cuCtxPushCurrent_v2(context))
        return NULL;
    CUdevice device;
    bool known = !cuda->cuCtxGetDevice(&device) && !cuda->cuDeviceGetUuid_v2(uuid, device);
    leave_context();
    struct workload *workload = known ? vacant_workload() : NULL;
    if (workload) {
        workload->context = context;
        workload->device = device;
    }
    return workload;
}

static void put_back(struct workload *workload, CUevent event)
{
    if (workload->spare_count < SPARE_EVENTS)
        workload->spares[workload->spare_count++] = event;
    else
        cuda->cuEventDestroy_v2(event);
}

static void put_back_all(struct workload *workload)
{
    for (const struct pace_batch *batch = workload->pace.oldest; batch; batch = batch->next)
        put_back(workload, batch->mark);
    pace_forget(&workload->pace);
}

static CUresult record(struct workload *workload, CUevent *event)
{
    CUresult result = cuda->cuCtxPushCurrent_v2(workload->context);
    if (result)
        return result;
    if (workload->spare_count)
        *event = workload->spares[--workload->spare_count];
    else
        result = cuda->cuEventCreate(event, CU_EVENT_DISABLE_TIMING);
    if (!result && (result = cuda->cuCtxRecordEvent(workload->context, *event)))
        put_back(workload, *event);
    leave_context();
    return result;
}

static void explain_once(CUresult result)
{
    static bool explained;
    if (result == CUDA_ERROR_NOT_SUPPORTED && !explained) {
        explained = true;
        log_warn("the driver cannot say when a context's work ends, so long kernels escape their "
                 "tenant's share; install driver 555 or later");
    }
}

void workload_mark(struct workload *workload, int64_t now)
{
    if (workload->pace.batch_count == PACE_BATCH_LIMIT)
        return;
    CUevent event;
    CUresult result = record(workload, &event);
    if (result) { // after a fault, for one, nothing runs any more
        explain_once(result);
        put_back_all(workload);
        workload->unmarked = false;
        workload->last_activity = now;
    } else if (pace_mark(&workload->pace, event)) {
        workload->unmarked = false;
    } else {
        put_back(workload, event);
    }
}

bool workload_poll(struct workload *workload, int64_t now)
{
    const struct pace_batch *batch = workload->pace.oldest;
    if (!batch)
        return false;
    bool entered = !cuda->cuCtxPushCurrent_v2(workload->context);
    unsigned finished = 0;
    for (; batch && cuda->cuEventQuery(batch->mark) != CUDA_ERROR_NOT_READY; batch = batch->next) {
        put_back(workload, batch->mark);
        finished++;
    }
    if (entered)
        leave_context();
    if (finished) {
        pace_finish(&workload->pace, finished, now);
        workload->last_activity = now;
    }
    return finished;
}

void workload_unwatch(struct workload *workload)
{
    if (workload->pace.oldest)
        workload->unmarked = true;
    put_back_all(workload);
    while (workload->spare_count)
        cuda->cuEventDestroy_v2(workload->spares[--workload->spare_count]);
    workload->watched = false;
}
