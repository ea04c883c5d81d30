#include "event.h"

#include <stdlib.h>

#include "allocation.h"
#include "base/clock.h"
#include "capture.h"
#include "ipc.h"
#include "stream.h"

#define EVENT_FLAGS (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS)

// The shared counts stay mapped, since queued work may still use them.
static void finish_event(void *event)
{
    CUevent ending = event;
    free(ending->capture_tails);
    if (ending->flags & CU_EVENT_INTERPROCESS)
        ipc_withdraw(ending->shared_offset);
}

struct object_kind event_kind = {.size = sizeof(struct CUevent_st), .finish = finish_event};

CUevent event_new(CUcontext context, unsigned flags)
{
    CUevent event = object_new(&event_kind, context);
    event->context = context;
    event->flags = flags;
    return event;
}

static CUresult event_check(CUevent event)
{
    REQUIRE(object_is(event, &event_kind), INVALID_HANDLE);
    return event->context->fault;
}

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
    ENTER(NEED_GOOD_CONTEXT);
    REQUIRE(event && !(flags & ~EVENT_FLAGS), INVALID_VALUE);
    struct event_counts *shared = NULL;
    uint64_t offset = 0;
    if (flags & CU_EVENT_INTERPROCESS) {
        REQUIRE(flags & CU_EVENT_DISABLE_TIMING, INVALID_VALUE);
        shared = arena_map(NULL, PAGE_BYTES, &offset);
        REQUIRE(shared && ipc_publish(shared, PAGE_BYTES, offset), OUT_OF_MEMORY);
    }
    *event = event_new(call.context, flags);
    (*event)->shared = shared;
    (*event)->shared_offset = offset;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent event)
{
    ENTER(NEED_INIT);
    TRY(event_check(event));
    object_drop(event);
    return CUDA_SUCCESS;
}

static CUresult run_timestamp(struct work *work, CUcontext context)
{
    CUevent event = work->object.handle;
    pthread_mutex_lock(&sim_lock);
    if (event->record_id == work->object.id)
        event->reached_ns = clock_ns();
    pthread_mutex_unlock(&sim_lock);
    return CUDA_SUCCESS;
}

void event_queue_record(CUevent event, CUstream stream)
{
    struct work *work;
    if (event->shared) {
        work = work_for_word_write((void *)&event->shared->reached, ++event->shared->recorded,
                                   sizeof(uint64_t));
        work->runs_after_fault = true;
    } else {
        work = work_new(run_timestamp, CU_GRAPH_NODE_TYPE_EVENT_RECORD, 0);
        work->object.handle = event;
        work->object.id = event->record_id = next_id();
    }
    queue_push(stream, work);
    event->recorded = queue_position(stream);
    event->capture = NULL;
}

void event_queue_wait(CUevent event, CUstream stream)
{
    struct work *work;
    if (event->shared) {
        work = work_for_word_wait((void *)&event->shared->reached, event->shared->recorded,
                                  sizeof(uint64_t), CU_STREAM_WAIT_VALUE_GEQ);
    } else {
        work = work_new(NULL, CU_GRAPH_NODE_TYPE_WAIT_EVENT, 0);
        work->follows = event->recorded;
    }
    queue_push(stream, work);
}

static CUresult capture_event_node(CUstream stream, CUevent event, CUgraphNodeType type)
{
    REQUIRE(stream->capture, ILLEGAL_STATE);
    struct work *work = work_new(NULL, type, 0);
    work->object.handle = event;
    work->object.id = event->object.id;
    return stream_submit(stream, work);
}

CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags)
{
    ENTER(NEED_INIT);
    TRY(event_check(event));
    TRY(stream_resolve(&call, &stream));
    REQUIRE(flags <= CU_EVENT_RECORD_EXTERNAL, INVALID_VALUE);
    REQUIRE(event->context == stream->context, INVALID_HANDLE);
    TRY(capture_check(stream));
    if (flags)
        return capture_event_node(stream, event, CU_GRAPH_NODE_TYPE_EVENT_RECORD);
    if (stream->capture)
        capture_record_event(stream, event);
    else
        event_queue_record(event, stream);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    return cuEventRecordWithFlags(event, stream, CU_EVENT_RECORD_DEFAULT);
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent event)
{
    ENTER(NEED_INIT);
    TRY(context_resolve(&context));
    TRY(event_check(event));
    REQUIRE(event->context == context, INVALID_HANDLE);
    REQUIRE(!event->shared, NOT_SUPPORTED);
    TRY(capture_forbid_in_context(context));
    // Work in the legacy stream would put the blocking streams in order, so none is queued.
    event->recorded = queue_position(stream_legacy(context));
    event->recorded.whole_context = true;
    event->record_id = next_id();
    event->reached_ns = clock_ns();
    event->capture = NULL;
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags)
{
    ENTER(NEED_INIT);
    TRY(stream_resolve(&call, &stream));
    TRY(event_check(event));
    REQUIRE(flags <= CU_EVENT_WAIT_EXTERNAL, INVALID_VALUE);
    TRY(capture_check(stream));
    if (flags)
        return capture_event_node(stream, event, CU_GRAPH_NODE_TYPE_WAIT_EVENT);
    if (stream->capture || event->capture)
        return capture_wait_event(stream, event);
    event_queue_wait(event, stream);
    return CUDA_SUCCESS;
}

static CUresult query(CUevent event)
{
    TRY(event_check(event));
    TRY(capture_forbid_on_event(event));
    bool reached = event->shared ? event->shared->reached >= event->shared->recorded
                                 : queue_has_reached(event->recorded);
    return reached ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventQuery(CUevent event)
{
    ENTER(NEED_INIT);
    TRY(capture_forbid_unsafe_call());
    return query(event);
}

CUresult cuEventSynchronize(CUevent event)
{
    ENTER(NEED_INIT);
    TRY(event_check(event));
    TRY(capture_forbid_on_event(event));
    TRY(capture_forbid_unsafe_call());
    CUcontext context = event->context;
    struct event_counts *shared = event->shared;
    if (shared) {
        uint64_t recorded = shared->recorded;
        pthread_mutex_unlock(&sim_lock);
        while (shared->reached < recorded && queue_keep_waiting(context))
            ;
        pthread_mutex_lock(&sim_lock);
    } else {
        queue_await(event->recorded);
    }
    return context_report(context);
}

static CUresult check_timed(CUevent event)
{
    TRY(event_check(event));
    TRY(capture_forbid_on_event(event));
    REQUIRE(event->recorded.stream && !(event->flags & CU_EVENT_DISABLE_TIMING), INVALID_HANDLE);
    return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime_v2(float *milliseconds, CUevent start, CUevent end)
{
    ENTER(NEED_INIT);
    TRY(check_timed(start));
    TRY(check_timed(end));
    TRY(query(start));
    TRY(query(end));
    return ANSWER(milliseconds, (float)(end->reached_ns - start->reached_ns) / NS_PER_MS);
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end)
{
    return cuEventElapsedTime_v2(milliseconds, start, end);
}
