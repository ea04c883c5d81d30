#include "capture.h"

#include <stdlib.h>

#include "event.h"
#include "graph.h"
#include "stream.h"

#define CAPTURE_STREAM_LIMIT 64

struct capture {
    struct capture *next;
    uint64_t id;
    CUstreamCaptureMode mode;
    pthread_t thread;
    bool invalidated;
    size_t stream_count;
    CUstream streams[CAPTURE_STREAM_LIMIT]; // it began on the first
};

static struct capture *open_captures;
static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static CUresult invalidate(struct capture *capture, CUresult cause)
{
    capture->invalidated = true;
    return cause;
}

// The capture that work on the legacy stream would have to wait for, if any.
static struct capture *blocking_capture(CUstream stream)
{
    if (stream != stream->context->legacy_stream)
        return NULL;
    for (struct capture *capture = open_captures; capture; capture = capture->next)
        for (size_t i = 0; i < capture->stream_count; i++)
            if (capture->streams[i]->context == stream->context &&
                !(capture->streams[i]->flags & CU_STREAM_NON_BLOCKING))
                return capture;
    return NULL;
}

CUresult capture_check(CUstream stream)
{
    struct capture *blocking = blocking_capture(stream);
    if (blocking)
        return invalidate(blocking, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    REQUIRE(!stream->capture || !stream->capture->capture->invalidated, STREAM_CAPTURE_INVALIDATED);
    return CUDA_SUCCESS;
}

CUresult capture_forbid_on_stream(CUstream stream)
{
    if (stream->capture)
        return invalidate(stream->capture->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return capture_check(stream);
}

// The capture in which the event was last recorded, if that is still open.
static struct capture *capture_of_event(CUevent event)
{
    struct capture *capture = event->capture ? open_captures : NULL;
    while (capture && capture->id != event->capture_id)
        capture = capture->next;
    return capture;
}

CUresult capture_forbid_on_event(CUevent event)
{
    struct capture *capture = capture_of_event(event);
    if (capture)
        return invalidate(capture, CUDA_ERROR_CAPTURED_EVENT);
    return event->capture ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult capture_forbid_in_context(CUcontext context)
{
    CUresult result = CUDA_SUCCESS;
    for (struct capture *capture = open_captures; capture; capture = capture->next)
        if (capture->streams[0]->context == context)
            result = invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return result;
}

CUresult capture_forbid_unsafe_call(void)
{
    CUresult result = CUDA_SUCCESS;
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
        return result;
    for (struct capture *capture = open_captures; capture; capture = capture->next) {
        bool forbids = pthread_equal(capture->thread, pthread_self())
                           ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED
                           : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                                 thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
        if (forbids)
            result = invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    return result;
}

void capture_add(CUstream stream, struct work *work)
{
    CUgraphNode node = graph_add(stream->capture, work, stream->capture_tails);
    stream->capture_tails = NULL;
    node_set_add(&stream->capture_tails, node);
}

void capture_record_event(CUstream stream, CUevent event)
{
    event->capture = stream->capture;
    event->capture_id = stream->capture->capture->id;
    node_set_clear(&event->capture_tails);
    node_set_add_all(&event->capture_tails, stream->capture_tails);
}

static CUresult join(CUgraph graph, CUstream stream)
{
    struct capture *capture = graph->capture;
    REQUIRE(capture->stream_count < CAPTURE_STREAM_LIMIT, OUT_OF_MEMORY);
    capture->streams[capture->stream_count++] = stream;
    stream->capture = graph;
    return CUDA_SUCCESS;
}

CUresult capture_wait_event(CUstream stream, CUevent event)
{
    if (!event->capture && !event->recorded.stream)
        return CUDA_SUCCESS;
    if (!event->capture)
        return invalidate(stream->capture->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    struct capture *capture = capture_of_event(event);
    REQUIRE(capture, INVALID_VALUE);
    if (stream == stream->context->legacy_stream)
        return invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (!stream->capture)
        TRY(join(event->capture, stream));
    if (stream->capture != event->capture)
        return invalidate(stream->capture->capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
    node_set_add_all(&stream->capture_tails, event->capture_tails);
    return CUDA_SUCCESS;
}

static void release_stream(CUstream stream)
{
    stream->capture = NULL;
    node_set_clear(&stream->capture_tails);
}

static void close_capture(CUgraph graph)
{
    struct capture *capture = graph->capture;
    struct capture **link = &open_captures;
    while (*link != capture)
        link = &(*link)->next;
    *link = capture->next;
    for (size_t i = 0; i < capture->stream_count; i++)
        release_stream(capture->streams[i]);
    graph->capture = NULL;
    free(capture);
}

void capture_leave(CUstream stream)
{
    CUgraph graph = stream->capture;
    if (!graph)
        return;
    struct capture *capture = graph->capture;
    if (stream == capture->streams[0]) {
        close_capture(graph);
        object_drop(graph);
        return;
    }
    for (size_t i = 1; i < capture->stream_count; i++)
        if (capture->streams[i] == stream)
            capture->streams[i] = capture->streams[--capture->stream_count];
    release_stream(stream);
}

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode)
{
    ENTER(NEED_INIT);
    TRY(stream_resolve(&call, &stream));
    REQUIRE((unsigned)mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE);
    REQUIRE(stream != stream->context->legacy_stream, STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(!stream->capture, ILLEGAL_STATE);
    CUgraph graph = object_new(&graph_kind, NULL);
    graph->capture = must_allocate(sizeof *graph->capture);
    *graph->capture = (struct capture){open_captures, next_id(), mode, .thread = pthread_self()};
    open_captures = graph->capture;
    return join(graph, stream);
}

// Whether every node leads to the end of the stream where the capture began.
static bool is_joined(CUgraph graph, CUstream origin)
{
    struct node_set *followed = NULL;
    node_set_add_all(&followed, origin->capture_tails);
    for (size_t i = 0; i < node_set_count(graph->nodes); i++)
        node_set_add_all(&followed, graph->nodes->nodes[i]->dependencies);
    bool joined = node_set_count(followed) == node_set_count(graph->nodes);
    free(followed);
    return joined;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *captured)
{
    ENTER(NEED_INIT);
    TRY(stream_resolve(&call, &stream));
    CUgraph graph = stream->capture;
    REQUIRE(graph, ILLEGAL_STATE);
    struct capture *capture = graph->capture;
    if (stream != capture->streams[0])
        return invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    CUresult result = CUDA_SUCCESS;
    if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
        !pthread_equal(capture->thread, pthread_self()))
        result = CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
    else if (capture->invalidated)
        result = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    else if (!is_joined(graph, stream))
        result = CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
    close_capture(graph);
    if (captured)
        *captured = result ? NULL : graph;
    if (result || !captured)
        object_drop(graph);
    return result;
}

CUresult cuStreamGetCaptureInfo_v3(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                                   CUgraph *graph, const CUgraphNode **tails,
                                   const CUgraphEdgeData **edges, size_t *tail_count)
{
    static const CUgraphEdgeData plain_edges[CAPTURE_STREAM_LIMIT];
    ENTER(NEED_INIT);
    TRY(stream_resolve(&call, &stream));
    REQUIRE(!blocking_capture(stream), STREAM_CAPTURE_IMPLICIT);
    if (!stream->capture)
        return ANSWER(status, CU_STREAM_CAPTURE_STATUS_NONE);
    if (stream->capture->capture->invalidated)
        return ANSWER(status, CU_STREAM_CAPTURE_STATUS_INVALIDATED);
    if (id)
        *id = stream->capture->capture->id;
    if (graph)
        *graph = stream->capture;
    if (tails)
        *tails = stream->capture_tails ? stream->capture_tails->nodes : NULL;
    if (edges)
        *edges = plain_edges;
    if (tail_count)
        *tail_count = node_set_count(stream->capture_tails);
    return ANSWER(status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
}

CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                                   CUgraph *graph, const CUgraphNode **tails, size_t *tail_count)
{
    return cuStreamGetCaptureInfo_v3(stream, status, id, graph, tails, NULL, tail_count);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status)
{
    return cuStreamGetCaptureInfo_v3(stream, status, NULL, NULL, NULL, NULL, NULL);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    ENTER(NEED_NOTHING);
    REQUIRE(mode && (unsigned)*mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE);
    CUstreamCaptureMode before = thread_mode;
    thread_mode = *mode;
    return ANSWER(mode, before);
}
