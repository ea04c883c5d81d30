#include "client/events.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/handle_map.h"
#include "client/fences.h"
#include "client/mirrors.h"
#include "client/order.h"
#include "client/shadows.h"
#include "client/streams.h"

#define FENCE_TRUST_NS (250 * NS_PER_MS)

static struct handle_map events;

struct event *event_find(CUevent handle)
{
    return handle ? handle_map_get(&events, (uintptr_t)handle) : NULL;
}

void event_drop(CUevent handle)
{
    free(handle_map_take(&events, (uintptr_t)handle));
}

static bool drop_if_in(void *event, void *context)
{
    if (((struct event *)event)->context != context)
        return false;
    free(event);
    return true;
}

void events_drop_all(struct context *context)
{
    handle_map_sweep(&events, drop_if_in, context);
    memset(context->event_pools, 0, sizeof context->event_pools);
}

// Batches double, so a program that makes few events gets few.
static CUresult create_from_pool(CUevent *handle, unsigned flags, struct event_pool *pool)
{
    CUevent batch[EVENT_BATCH_LIMIT];
    state_lock();
    unsigned count = pool->count ? 0 : smaller(2 * pool->last_batch + 1, EVENT_BATCH_LIMIT);
    if (count)
        pool->last_batch = count;
    else
        *handle = pool->spare[--pool->count];
    state_unlock();
    if (!count)
        return CUDA_SUCCESS;
    CUresult result = rpc_cvCreateEvents(batch, count, flags);
    if (result)
        return result;
    *handle = batch[--count];
    state_lock();
    while (count && pool->count < EVENT_BATCH_LIMIT)
        pool->spare[pool->count++] = batch[--count];
    state_unlock();
    while (count)
        client_cuEventDestroy_v2(batch[--count]);
    return CUDA_SUCCESS;
}

CUresult client_cuEventCreate(CUevent *handle, unsigned flags)
{
    struct context *context = this_thread.context;
    if (!handle || flags >= EVENT_POOLS || !context || !context->usable || !may_shortcut())
        return rpc_cuEventCreate(handle, flags);
    CUresult result = create_from_pool(handle, flags, &context->event_pools[flags]);
    struct event *event = result ? NULL : malloc(sizeof *event);
    if (event) {
        *event = (struct event){.context = context, .timed = !(flags & CU_EVENT_DISABLE_TIMING)};
        state_lock();
        if (!handle_map_put(&events, (uintptr_t)*handle, event))
            free(event);
        state_unlock();
    }
    return result;
}

// Its record is dropped when the call takes its place in the order.
CUresult client_cuEventDestroy_v2(CUevent handle)
{
    struct call call;
    call_begin(&call, CALL_cuEventDestroy_v2);
    put_word(&call.message, (uintptr_t)handle);
    call.event = handle;
    call.may_defer = handle;
    return call_end(&call, call_send(&call));
}

// Programs poll such events as they go, and each question would cost a round trip. The fence goes
// first, so that it has been written whenever the event is complete.
static void put_fence_before(CUevent handle, CUstream stream)
{
    if (open_captures || this_thread.in_callback || !may_shortcut())
        return;
    state_lock();
    const struct event *event = event_find(handle);
    const struct stream *found = stream_find(stream);
    bool is_wanted = event && !event->timed && event->context == this_thread.context && found &&
                     found->context == event->context;
    state_unlock();
    struct fence fence = is_wanted ? fence_take() : (struct fence){0};
    if (fence.word && !fence_follow(fence, stream, (struct span){0}))
        this_thread.record_fence = fence;
}

CUresult client_cuEventRecord(CUevent handle, CUstream stream)
{
    if (!connection.remote)
        return rpc_cuEventRecord(handle, stream);
    put_fence_before(handle, stream);
    CUresult result = rpc_cuEventRecord(handle, stream);
    this_thread.record_fence.word = NULL;
    return result;
}

CUresult client_cuEventRecordWithFlags(CUevent handle, CUstream stream, unsigned flags)
{
    return flags || !connection.remote ? rpc_cuEventRecordWithFlags(handle, stream, flags)
                                       : client_cuEventRecord(handle, stream);
}

// Whether the fence's word may answer a query with "not ready". Needs the state lock.
static bool trusts_fence(struct event *event)
{
    int64_t now = clock_ns();
    bool trusts = !event->ask_after || now < event->ask_after;
    if (!event->ask_after || !trusts)
        event->ask_after = now + FENCE_TRUST_NS;
    return trusts;
}

// An event stays complete until it is recorded again, by name or by work that is not tracked.
static CUresult await_complete(CUevent handle, bool blocks)
{
    CUresult (*ask)(CUevent) = blocks ? rpc_cuEventSynchronize : rpc_cuEventQuery;
    if (!may_shortcut() || open_captures || this_thread.in_callback)
        return ask(handle);
    state_lock();
    struct event *event = event_find(handle);
    uint64_t untracked = clocks.untracked;
    uint64_t recorded = event ? event->recorded : 0;
    bool complete = event && (event->complete_at == untracked ||
                              (event->context->idle_at == clocks.work && !event->captured));
    bool has_fence = !complete && event && event->fence.word && event->fence_at == untracked;
    bool fence_came = has_fence && fence_is_done(event->fence);
    complete |= fence_came && !has_managed_variables;
    bool queued = !blocks && !complete && !fence_came &&
                  (!sequence_is_taken(recorded) || (has_fence && trusts_fence(event)));
    state_unlock();
    if (complete && fence_came && mirrors_exist())
        mirrors_pull();
    if (complete || queued)
        return complete ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
    CUresult result = ask(handle);
    if (!result) {
        state_lock();
        event = event_find(handle);
        if (event && event->recorded == recorded)
            event->complete_at = untracked;
        state_unlock();
    }
    return result;
}

CUresult client_cuEventSynchronize(CUevent handle)
{
    return await_complete(handle, true);
}

CUresult client_cuEventQuery(CUevent handle)
{
    return await_complete(handle, false);
}
