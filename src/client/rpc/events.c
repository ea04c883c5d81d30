#include "client/rpc/events.h"

#include "client/rpc/call.h"
#include "client/state/events.h"

#define FIRST_BATCH (connection.remote ? 8 : 1)
#define BATCH_GROWTH (connection.remote ? 4 : 2)

// Batches grow, so a program that makes few events gets few.
static CUresult create_from_pool(CUevent *handle, unsigned flags, struct event_pool *pool)
{
    CUevent batch[EVENT_BATCH_LIMIT];
    state_lock();
    unsigned count =
        pool->count ? 0 : min_u64(BATCH_GROWTH * pool->last_batch + FIRST_BATCH, EVENT_BATCH_LIMIT);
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
        event_destroy(batch[--count]);
    return CUDA_SUCCESS;
}

CUresult event_create(CUevent *handle, unsigned flags)
{
    struct context *context = this_thread.context;
    if (!handle || flags >= EVENT_POOLS || !context || !context->usable || !may_shortcut())
        return rpc_cuEventCreate(handle, flags);
    CUresult result = create_from_pool(handle, flags, &context->event_pools[flags]);
    if (!result) {
        state_lock();
        event_add(*handle, context, flags);
        state_unlock();
    }
    return result;
}

// Its record is dropped when the call takes its place in the order.
CUresult event_destroy(CUevent handle)
{
    struct call call;
    call_begin(&call, CALL_cuEventDestroy_v2);
    put_word(&call.message, (uintptr_t)handle);
    call.event = handle;
    call.may_defer = handle;
    return call_end(&call, call_send(&call));
}
