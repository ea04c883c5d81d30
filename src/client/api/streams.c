// Streams and events.
#include "client/hostmem/fences.h"
#include "client/hostmem/host_pools.h"
#include "client/rpc/call.h"
#include "client/rpc/events.h"
#include "client/rpc/spares.h"
#include "client/rpc/waits.h"
#include "client/state/captures.h"

// Null if the context has as many kinds of spare stream as it can.
static struct stream_pool *pool_for(struct context *context, unsigned flags, int priority)
{
    for (struct stream_pool *pool = context->stream_pools;
         pool < context->stream_pools + STREAM_POOLS; pool++)
        if (pool->count && pool->flags == flags && pool->priority == priority)
            return pool;
    for (struct stream_pool *pool = context->stream_pools;
         pool < context->stream_pools + STREAM_POOLS; pool++)
        if (!pool->count)
            return pool;
    return NULL;
}

// Frameworks make their streams by the hundred. A program that makes just one gets no spares.
static CUresult create_from_pool(CUstream *handle, unsigned flags, int priority,
                                 struct context *context)
{
    CUstream batch[STREAM_BATCH_LIMIT];
    state_lock();
    struct stream_pool *pool = pool_for(context, flags, priority);
    bool has_spare = pool && pool->count;
    unsigned count = pool && context->streams_made ? STREAM_BATCH_LIMIT : 1;
    if (has_spare)
        *handle = pool->spare[--pool->count];
    else
        context->streams_made += count;
    state_unlock();
    CUresult result = has_spare ? CUDA_SUCCESS : rpc_cvCreateStreams(batch, count, flags, priority);
    if (has_spare || result)
        return result;
    *handle = batch[0];
    state_lock();
    for (pool = pool_for(context, flags, priority);
         pool && count > 1 && pool->count < STREAM_BATCH_LIMIT;) {
        pool->flags = flags;
        pool->priority = priority;
        pool->spare[pool->count++] = batch[--count];
    }
    state_unlock();
    while (count > 1)
        rpc_cuStreamDestroy_v2(batch[--count]);
    return CUDA_SUCCESS;
}

// The driver deals out its hardware queues as streams are made, so only a network is worth spares.
static bool takes_from_pool(const CUstream *handle, unsigned flags)
{
    const struct context *context = this_thread.context;
    return handle && flags <= CU_STREAM_NON_BLOCKING && may_shortcut() && connection.remote &&
           context && context->usable && !context->green;
}

CUresult client_cuStreamCreate(CUstream *handle, unsigned flags)
{
    CUresult result = takes_from_pool(handle, flags)
                          ? create_from_pool(handle, flags, 0, this_thread.context)
                          : rpc_cuStreamCreate(handle, flags);
    return stream_track(result, handle, flags, this_thread.context);
}

CUresult client_cuStreamCreateWithPriority(CUstream *handle, unsigned flags, int priority)
{
    CUresult result = takes_from_pool(handle, flags)
                          ? create_from_pool(handle, flags, priority, this_thread.context)
                          : rpc_cuStreamCreateWithPriority(handle, flags, priority);
    return stream_track(result, handle, flags, this_thread.context);
}

CUresult client_cuStreamDestroy_v2(CUstream handle)
{
    if (!connection_started())
        return CUDA_ERROR_NOT_INITIALIZED;
    if ((uintptr_t)handle <= (uintptr_t)CU_STREAM_PER_THREAD)
        return rpc_cuStreamDestroy_v2(handle);
    if (this_thread.in_callback)
        return CUDA_ERROR_NOT_PERMITTED;
    struct call call;
    call_begin(&call, CALL_cuStreamDestroy_v2);
    put_word(&call.message, (uintptr_t)handle);
    spares_release();
    state_lock();
    const struct stream *stream = stream_find(handle);
    bool may_capture = capture_of(stream);
    call.may_defer = stream && !may_capture && !stream->context->green;
    if (may_capture)
        captures_doubt();
    stream_drop(handle);
    state_unlock();
    CUresult result = call_end(&call, call_send(&call));
    if (!result && may_capture)
        capture_close(handle);
    return result;
}

CUresult client_cuStreamSynchronize(CUstream handle)
{
    return connection_started() ? host_pools_after_wait(stream_await(handle, NEWS_OF_WAIT))
                                : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult client_cuStreamQuery(CUstream handle)
{
    return connection_started() ? stream_await(handle, NEWS_OF_QUERY) : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult client_cuEventCreate(CUevent *handle, unsigned flags)
{
    return event_create(handle, flags);
}

CUresult client_cuEventDestroy_v2(CUevent handle)
{
    return event_destroy(handle);
}

CUresult client_cuEventRecord(CUevent handle, CUstream stream)
{
    return event_record(handle, stream);
}

CUresult client_cuEventRecordWithFlags(CUevent handle, CUstream stream, unsigned flags)
{
    return flags || !connection.remote ? rpc_cuEventRecordWithFlags(handle, stream, flags)
                                       : event_record(handle, stream);
}

CUresult client_cuEventSynchronize(CUevent handle)
{
    return host_pools_after_wait(event_await(handle, NEWS_OF_WAIT));
}

CUresult client_cuEventQuery(CUevent handle)
{
    return event_await(handle, NEWS_OF_QUERY);
}

CUresult client_cuIpcGetEventHandle(CUipcEventHandle *shared, CUevent handle)
{
    shares_with_other_processes = true;
    return rpc_cuIpcGetEventHandle(shared, handle);
}

CUresult client_cuIpcOpenEventHandle(CUevent *handle, CUipcEventHandle shared)
{
    shares_with_other_processes = true;
    return rpc_cuIpcOpenEventHandle(handle, shared);
}
