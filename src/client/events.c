#include "client/events.h"

#include <stdlib.h>

#include "base/handle_map.h"
#include "client/order.h"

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
    CUresult result = remote_cvCreateEvents(batch, count, flags);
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
        return remote_cuEventCreate(handle, flags);
    CUresult result = create_from_pool(handle, flags, &context->event_pools[flags]);
    struct event *event = result ? NULL : malloc(sizeof *event);
    if (event) {
        *event = (struct event){.context = context};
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

// An event stays complete until it is recorded again, by name or by work that is not tracked.
static CUresult await_complete(CUevent handle, bool blocks)
{
    CUresult (*ask)(CUevent) = blocks ? remote_cuEventSynchronize : remote_cuEventQuery;
    if (!may_shortcut() || open_captures || this_thread.in_callback)
        return ask(handle);
    state_lock();
    struct event *event = event_find(handle);
    uint64_t untracked = clocks.untracked;
    uint64_t recorded = event ? event->recorded : 0;
    bool complete = event && (event->complete_at == untracked ||
                              (event->context->idle_at == clocks.work && !event->captured));
    bool queued = !blocks && !complete && !mark_is_taken(recorded);
    state_unlock();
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
