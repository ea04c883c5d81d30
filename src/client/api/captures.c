// Beginning and ending captures, and what programs ask about them and their graphs.
#include "client/api/captures.h"

#include "client/rpc/capture_status.h"
#include "client/rpc/reply_cache.h"
#include "client/rpc/waits.h"
#include "client/state/captures.h"

static struct cache_key key_of(CUgraph graph)
{
    return cache_key_make(CALL_cvEndCapture, SCOPE_NODES, (uintptr_t)graph, "", 0);
}

static void captured_graph_note(CUgraph graph, struct captured_graph facts)
{
    state_lock();
    struct cache_key key = key_of(graph);
    state_unlock();
    cache_store(&key, &facts, sizeof facts);
}

bool captured_graph_find(CUgraph graph, struct captured_graph *facts)
{
    struct call call;
    call_begin(&call, CALL_cvEndCapture);
    state_lock();
    struct cache_key key = key_of(graph);
    bool is_known = may_shortcut() && cache_fetch(&key, &call);
    state_unlock();
    if (is_known)
        take_value(&call.reply, facts, sizeof *facts);
    call_end(&call, CUDA_SUCCESS);
    return is_known;
}

CUresult client_cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count)
{
    struct captured_graph facts;
    if (nodes || !count || !captured_graph_find(graph, &facts))
        return rpc_cuGraphGetNodes(graph, nodes, count);
    *count = facts.node_count;
    return CUDA_SUCCESS;
}

CUresult client_cuGraphDestroy(CUgraph graph)
{
    struct captured_graph facts;
    struct call call;
    call_begin(&call, CALL_cuGraphDestroy);
    put_word(&call.message, (uintptr_t)graph);
    call.may_defer = captured_graph_find(graph, &facts) && !this_thread.in_callback;
    last_nodes_forget(graph);
    return call_end(&call, call_send(&call));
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

// The capture is open before the call is sent, so no other thread takes the stream for a plain one.
CUresult client_cuStreamBeginCapture(CUstream handle)
{
    struct capture *capture = capture_open(handle, CU_STREAM_CAPTURE_MODE_GLOBAL, &(bool){0});
    return capture ? capture_settle(capture, handle, rpc_cuStreamBeginCapture(handle))
                   : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult client_cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode mode)
{
    struct call call;
    call_begin(&call, CALL_cuStreamBeginCapture_v2);
    put_word(&call.message, (uintptr_t)handle);
    put_word(&call.message, mode);
    call.stream = handle;
    struct capture *capture = capture_open(handle, mode, &call.may_defer);
    return call_end(&call, capture ? capture_settle(capture, handle, call_send(&call))
                                   : CUDA_ERROR_OUT_OF_MEMORY);
}

CUresult client_cuStreamBeginCaptureToGraph(CUstream handle, CUgraph graph,
                                            const CUgraphNode *dependencies,
                                            const CUgraphEdgeData *edges, size_t count,
                                            CUstreamCaptureMode mode)
{
    struct capture *capture = capture_open(handle, mode, &(bool){0});
    if (!capture)
        return CUDA_ERROR_OUT_OF_MEMORY;
    state_lock();
    capture->outline = 0; // the graph has other nodes too
    scope_change(SCOPE_NODES);
    state_unlock();
    return capture_settle(
        capture, handle,
        rpc_cuStreamBeginCaptureToGraph(handle, graph, dependencies, edges, count, mode));
}

// Any call may differ from the graph and so fail, which is why none of them is deferred.
CUresult client_cuStreamBeginRecaptureToGraph(CUstream handle, CUstreamCaptureMode mode,
                                              CUgraph graph, CUgraphRecaptureCallback callback,
                                              void *data)
{
    (void)data;
    if (callback)
        return REFUSE("a callback for cuStreamBeginRecaptureToGraph",
                      "pass none, or capture anew and use cuGraphExecUpdate");
    struct capture *capture = capture_open(handle, mode, &(bool){0});
    if (!capture)
        return CUDA_ERROR_OUT_OF_MEMORY;
    state_lock();
    capture->is_doubtful = true;
    scope_change(SCOPE_NODES);
    state_unlock();
    return capture_settle(capture, handle, rpc_cvBeginRecapture(handle, mode, graph));
}

// The stream's capture, if this thread may end it and every call in it was deferred. Needs the
// state lock.
static const struct capture *capture_with_outline(CUstream handle)
{
    const struct capture *capture = capture_if_sound(capture_of(stream_find(handle)));
    return capture_outline(capture) && capture->origin == stream_identity(handle) &&
                   capture->thread == &this_thread
               ? capture
               : NULL;
}

// A capture with the same calls as one that ended well has joined its streams too, and has as many
// nodes.
static struct cache_key precedent_key(CUstream handle, const uint64_t *outline)
{
    return cache_key_make(CALL_cvEndCaptureAs, SCOPE_FUNCTION, (uintptr_t)handle, outline,
                          sizeof *outline);
}

// Returns CUDA_ERROR_NOT_FOUND unless the outcome is known: a chain has no stream to join, and a
// node for each launch.
static CUresult end_as_foreseen(CUstream handle, CUgraph *graph, size_t *node_count)
{
    struct call call;
    call_begin(&call, CALL_cvEndCaptureAs);
    state_lock();
    const struct capture *capture = may_shortcut() ? capture_with_outline(handle) : NULL;
    struct cache_key key =
        capture ? precedent_key(handle, &capture->outline) : (struct cache_key){0};
    if (capture && connection.remote && capture->is_chain && capture->chain_length) {
        *node_count = capture->chain_length;
        call.may_defer = true;
    } else if (capture && cache_fetch(&key, &call)) {
        take_value(&call.reply, node_count, sizeof *node_count);
        call.may_defer = true;
    }
    CUgraph known = capture ? capture->graph : NULL;
    uint64_t placeholder = capture && !known ? placeholder_in(capture->id, 0) : 0;
    state_unlock();
    if (!call.may_defer)
        return call_end(&call, CUDA_ERROR_NOT_FOUND);
    put_word(&call.message, (uintptr_t)handle);
    put_word(&call.message, placeholder);
    call.stream = handle;
    CUresult result = call_send(&call);
    *graph = result ? NULL : known ?: (CUgraph)placeholder;
    return call_end(&call, result);
}

// Some failures end the capture and some do not, so the driver is asked.
CUresult client_cuStreamEndCapture(CUstream handle, CUgraph *graph)
{
    struct captured_graph facts = {0};
    CUresult result = graph ? end_as_foreseen(handle, graph, &facts.node_count)
                            : rpc_cuStreamEndCapture(handle, graph);
    if (graph && result == CUDA_ERROR_NOT_FOUND)
        result = rpc_cvEndCapture(handle, graph, &facts.node_count);
    if (!result || !stream_is_capturing(handle))
        facts.outline = capture_close(handle);
    if (result || !graph || facts.node_count == SIZE_MAX)
        return result;
    captured_graph_note(*graph, facts);
    state_lock();
    struct cache_key key = precedent_key(handle, &facts.outline);
    state_unlock();
    if (facts.outline)
        cache_store(&key, &facts.node_count, sizeof facts.node_count);
    return result;
}

CUresult client_cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status)
{
    return capture_status_answer(handle, (struct capture_question){.status = status})
               ? CUDA_SUCCESS
               : rpc_cuStreamIsCapturing(handle, status);
}

CUresult client_cuStreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus *status,
                                       cuuint64_t *id)
{
    return capture_status_answer(handle, (struct capture_question){.status = status, .id = id})
               ? CUDA_SUCCESS
               : capture_id_translate(rpc_cuStreamGetCaptureInfo(handle, status, id), status, id);
}

// The worker needs the count to send the arrays, whether or not the caller wants it.
CUresult client_cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus *status,
                                          cuuint64_t *id, CUgraph *graph,
                                          const CUgraphNode **dependencies, size_t *count)
{
    size_t unwanted = 0;
    return capture_status_answer(
               handle, (struct capture_question){status, id, graph, dependencies, NULL, count})
               ? CUDA_SUCCESS
               : capture_id_translate(rpc_cuStreamGetCaptureInfo_v2(handle, status, id, graph,
                                                                    dependencies,
                                                                    count ? count : &unwanted),
                                      status, id);
}

CUresult client_cuStreamGetCaptureInfo_v3(CUstream handle, CUstreamCaptureStatus *status,
                                          cuuint64_t *id, CUgraph *graph,
                                          const CUgraphNode **dependencies,
                                          const CUgraphEdgeData **edges, size_t *count)
{
    size_t unwanted = 0;
    return capture_status_answer(
               handle, (struct capture_question){status, id, graph, dependencies, edges, count})
               ? CUDA_SUCCESS
               : capture_id_translate(rpc_cuStreamGetCaptureInfo_v3(handle, status, id, graph,
                                                                    dependencies, edges,
                                                                    count ? count : &unwanted),
                                      status, id);
}
