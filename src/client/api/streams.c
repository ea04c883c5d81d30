// Streams and their captures.
#include "client/rpc/call.h"
#include "client/rpc/waits.h"
#include "client/state/captures.h"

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
    if ((uintptr_t)handle <= (uintptr_t)CU_STREAM_PER_THREAD)
        return rpc_cuStreamDestroy_v2(handle);
    state_lock();
    stream_drop(handle);
    state_unlock();
    CUresult result = rpc_cuStreamDestroy_v2(handle);
    if (!result)
        capture_close(handle);
    return result;
}

CUresult client_cuStreamSynchronize(CUstream handle)
{
    return connection_started() ? stream_await(handle, NEWS_OF_WAIT) : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult client_cuStreamQuery(CUstream handle)
{
    return connection_started() ? stream_await(handle, NEWS_OF_QUERY) : CUDA_ERROR_NOT_INITIALIZED;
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

// The capture is open before the call is sent, so no call is deferred into it.
CUresult client_cuStreamBeginCapture(CUstream handle)
{
    struct capture *capture = capture_open(handle, CU_STREAM_CAPTURE_MODE_GLOBAL);
    return capture ? capture_settle(capture, handle, rpc_cuStreamBeginCapture(handle))
                   : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult client_cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode mode)
{
    struct capture *capture = capture_open(handle, mode);
    return capture ? capture_settle(capture, handle, rpc_cuStreamBeginCapture_v2(handle, mode))
                   : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult client_cuStreamBeginCaptureToGraph(CUstream handle, CUgraph graph,
                                            const CUgraphNode *dependencies,
                                            const CUgraphEdgeData *edges, size_t count,
                                            CUstreamCaptureMode mode)
{
    struct capture *capture = capture_open(handle, mode);
    return capture ? capture_settle(capture, handle,
                                    rpc_cuStreamBeginCaptureToGraph(handle, graph, dependencies,
                                                                    edges, count, mode))
                   : CUDA_ERROR_OUT_OF_MEMORY;
}

// Some failures end the capture and some do not, so the driver is asked.
CUresult client_cuStreamEndCapture(CUstream handle, CUgraph *graph)
{
    CUresult result = rpc_cuStreamEndCapture(handle, graph);
    if (!result || !stream_is_capturing(handle))
        capture_close(handle);
    return result;
}

static bool surely_not_capturing(CUstream handle, CUstreamCaptureStatus *status)
{
    if (!status || !may_shortcut())
        return false;
    state_lock();
    const struct stream *stream = stream_find(handle);
    bool known = stream && !capture_of(stream);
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
