#include "client/streams.h"

#include <stdlib.h>

#include "base/handle_map.h"
#include "client/allocations.h"
#include "client/channels.h"
#include "client/contexts.h"
#include "client/graphs.h"
#include "client/order.h"
#include "client/remote.h"

static struct handle_map streams;

struct stream *stream_find(CUstream handle)
{
    struct thread *thread = &this_thread;
    if ((uintptr_t)handle > (uintptr_t)CU_STREAM_PER_THREAD)
        return handle_map_get(&streams, (uintptr_t)handle);
    if (!thread->context || !thread->context->usable)
        return NULL;
    if (!stream_is_per_thread(handle))
        return &thread->context->legacy;
    if (!thread->channel)
        return NULL;
    struct stream *own = &thread->channel->own_stream;
    if (own->context != thread->context) // the thread has one in each context
        own->idle_at = own->uploading_at = 0;
    own->context = thread->context;
    thread->channel->own_stream_used = true;
    return own;
}

static void end_capture(struct stream *stream)
{
    if (stream && stream->capturing) {
        stream->capturing = false;
        open_captures--;
    }
}

static bool drop_if_in(void *stream, void *context)
{
    if (((struct stream *)stream)->context != context)
        return false;
    end_capture(stream);
    free(stream);
    return true;
}

void streams_drop_all(struct context *context)
{
    handle_map_sweep(&streams, drop_if_in, context);
}

CUresult stream_track(CUresult result, const CUstream *handle, unsigned flags,
                      struct context *context)
{
    struct stream *stream = result || !context ? NULL : malloc(sizeof *stream);
    if (!stream)
        return result; // a stream without a record works too, by round trips
    *stream = (struct stream){.context = context, .blocking = !(flags & CU_STREAM_NON_BLOCKING)};
    state_lock();
    free(handle_map_take(&streams, (uintptr_t)*handle));
    if (!handle_map_put(&streams, (uintptr_t)*handle, stream))
        free(stream);
    state_unlock();
    return result;
}

CUresult client_cuStreamCreate(CUstream *handle, unsigned flags)
{
    return stream_track(rpc_cuStreamCreate(handle, flags), handle, flags, this_thread.context);
}

CUresult client_cuStreamCreateWithPriority(CUstream *handle, unsigned flags, int priority)
{
    return stream_track(rpc_cuStreamCreateWithPriority(handle, flags, priority), handle, flags,
                        this_thread.context);
}

CUresult client_cuStreamDestroy_v2(CUstream handle)
{
    if (!connection_started())
        return CUDA_ERROR_NOT_INITIALIZED;
    state_lock();
    struct stream *stream = handle_map_take(&streams, (uintptr_t)handle);
    state_unlock();
    CUresult result = rpc_cuStreamDestroy_v2(handle);
    end_capture(stream);
    free(stream);
    return result;
}

void stream_note_idle(CUstream handle, uint64_t work)
{
    struct stream *stream = stream_find(handle);
    if (!stream)
        return;
    stream->idle_at = work;
    if (stream->alone_at == work)
        context_note_idle(stream->context, work);
}

// Whether new work on the stream would wait for nothing.
static bool is_quiet(const struct stream *stream)
{
    const struct context *context = stream->context;
    bool stands_alone =
        !stream->blocking || (stream == &context->legacy && !context->blocking_work_is_ahead);
    return context->idle_at == clocks.work || (stream->idle_at == clocks.work && stands_alone);
}

// Outstanding work could read the memory too soon, if the program can release it without a call.
// That is tracked only for a remote worker, so with a near one there must be no work at all. There
// any memory but the plain kind may also have been shared by descriptor.
bool upload_needs_no_wait(CUstream handle, struct span target)
{
    const struct stream *stream = stream_find(handle);
    if (!stream || stream->context != this_thread.context)
        return false;
    bool follows_such_uploads = stream->uploading_at == clocks.work;
    if (connection.remote)
        return (follows_such_uploads || is_quiet(stream)) && !work_may_await_program();
    return (follows_such_uploads || !any_context_is_busy()) &&
           is_plain_memory(target.start, target.size);
}

void stream_note_upload(CUstream handle, uint64_t work)
{
    struct stream *stream = stream_find(handle);
    if (stream && clocks.work == work + 1) // else it waited, or another call came between
        stream->uploading_at = clocks.work;
}

// The program cannot see such uploads but through later calls, and those follow this one.
static CUresult synchronize_without_waiting(CUstream handle)
{
    struct call call;
    call_begin(&call, CALL_cuStreamSynchronize);
    put_word(&call.message, (uintptr_t)handle);
    call.stream = handle;
    call.may_defer = true;
    return call_end(&call, call_send(&call));
}

// A stream stays idle until some call may have started work, on any stream.
static CUresult await_idle(CUstream handle, bool blocks)
{
    CUresult (*ask)(CUstream) = blocks ? rpc_cuStreamSynchronize : rpc_cuStreamQuery;
    if (!may_shortcut() || open_captures || this_thread.in_callback)
        return ask(handle);
    state_lock();
    const struct stream *stream = stream_find(handle);
    uint64_t work = clocks.work;
    bool idle = stream && (stream->idle_at == work || stream->context->idle_at == work);
    if (blocks && stream && stream->uploading_at == work && !shares_device_memory)
        ask = synchronize_without_waiting;
    bool queued = !blocks && stream && !sequence_is_taken(stream->last);
    state_unlock();
    if (idle || queued)
        return idle ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
    CUresult result = ask(handle);
    if (!result) {
        state_lock();
        stream_note_idle(handle, work);
        state_unlock();
    }
    return result;
}

CUresult client_cuStreamSynchronize(CUstream handle)
{
    return await_idle(handle, true);
}

CUresult client_cuStreamQuery(CUstream handle)
{
    return await_idle(handle, false);
}

CUresult client_cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    if (!connection_started())
        return CUDA_ERROR_NOT_INITIALIZED;
    if (!mode || (unsigned)*mode > CU_STREAM_CAPTURE_MODE_RELAXED)
        return CUDA_ERROR_INVALID_VALUE;
    CUstreamCaptureMode before = this_thread.capture_mode;
    this_thread.capture_mode = (uint8_t)*mode;
    *mode = before;
    return CUDA_SUCCESS;
}

// The count goes up before the call is sent, so no call is deferred into the capture. For a stream
// without a record it stays up until cuStreamEndCapture.
static CUresult capture_began(CUstream handle, CUresult result)
{
    if (result) {
        open_captures--;
        return result;
    }
    state_lock();
    struct stream *stream = stream_find(handle);
    if (stream)
        stream->capturing = true;
    state_unlock();
    return CUDA_SUCCESS;
}

CUresult client_cuStreamBeginCapture(CUstream handle)
{
    open_captures++;
    return capture_began(handle, rpc_cuStreamBeginCapture(handle));
}

CUresult client_cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode mode)
{
    open_captures++;
    return capture_began(handle, rpc_cuStreamBeginCapture_v2(handle, mode));
}

CUresult client_cuStreamBeginCaptureToGraph(CUstream handle, CUgraph graph,
                                            const CUgraphNode *dependencies,
                                            const CUgraphEdgeData *edges, size_t count,
                                            CUstreamCaptureMode mode)
{
    open_captures++;
    return capture_began(
        handle, rpc_cuStreamBeginCaptureToGraph(handle, graph, dependencies, edges, count, mode));
}

bool stream_is_capturing(CUstream handle)
{
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    return open_captures && !rpc_cuStreamIsCapturing(handle, &status) && status;
}

// Some failures end the capture and some do not, so the driver is asked.
CUresult client_cuStreamEndCapture(CUstream handle, CUgraph *graph)
{
    CUresult result = rpc_cuStreamEndCapture(handle, graph);
    if (!connection_started() || (result && stream_is_capturing(handle)))
        return result;
    state_lock();
    struct stream *stream = stream_find(handle);
    end_capture(stream);
    open_captures -= !stream && open_captures &&
                     (!result || result == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED ||
                      result == CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    state_unlock();
    return graph_count_new(result);
}

static bool surely_not_capturing(CUstream handle, CUstreamCaptureStatus *status)
{
    if (!status || open_captures || !may_shortcut())
        return false;
    state_lock();
    bool known = stream_find(handle);
    state_unlock();
    if (known)
        *status = CU_STREAM_CAPTURE_STATUS_NONE;
    return known;
}

CUresult client_cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status)
{
    return surely_not_capturing(handle, status) ? CUDA_SUCCESS
                                                : rpc_cuStreamIsCapturing(handle, status);
}

CUresult client_cuStreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus *status,
                                       cuuint64_t *id)
{
    return surely_not_capturing(handle, status) ? CUDA_SUCCESS
                                                : rpc_cuStreamGetCaptureInfo(handle, status, id);
}

// The worker needs the count to send the arrays, whether or not the caller wants it.
CUresult client_cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus *status,
                                          cuuint64_t *id, CUgraph *graph,
                                          const CUgraphNode **dependencies, size_t *count)
{
    size_t unwanted = 0;
    return surely_not_capturing(handle, status)
               ? CUDA_SUCCESS
               : rpc_cuStreamGetCaptureInfo_v2(handle, status, id, graph, dependencies,
                                               count ? count : &unwanted);
}

CUresult client_cuStreamGetCaptureInfo_v3(CUstream handle, CUstreamCaptureStatus *status,
                                          cuuint64_t *id, CUgraph *graph,
                                          const CUgraphNode **dependencies,
                                          const CUgraphEdgeData **edges, size_t *count)
{
    size_t unwanted = 0;
    return surely_not_capturing(handle, status)
               ? CUDA_SUCCESS
               : rpc_cuStreamGetCaptureInfo_v3(handle, status, id, graph, dependencies, edges,
                                               count ? count : &unwanted);
}
