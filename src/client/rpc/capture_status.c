#include "client/rpc/capture_status.h"

#include "base/handle_map.h"
#include "client/rpc/order.h"
#include "client/rpc/reply_cache.h"
#include "client/rpc/returned.h"
#include "client/state/captures.h"
#include "protocol/shapes.h"

// So that no node gets two names.
static pthread_mutex_t learning = PTHREAD_MUTEX_INITIALIZER;

static struct handle_map latest_placeholders; // by graph, under the state lock

void last_nodes_forget(CUgraph graph)
{
    state_lock();
    uint64_t latest =
        graph ? (uintptr_t)handle_map_take(&latest_placeholders, (uintptr_t)graph) : 0;
    state_unlock();
    for (; latest / sizeof(void *) % PLACEHOLDERS_PER_CAPTURE; latest -= sizeof(void *))
        returned_drop(latest);
}

// Above any that the driver gives.
static cuuint64_t own_id(const struct capture *capture)
{
    return FIRST_PLACEHOLDER + capture->id;
}

// These three need the state lock.
static struct last_nodes *last_nodes_of(struct stream *stream, const struct capture *capture)
{
    return capture && stream->last_nodes.capture == capture->id &&
                   stream->last_nodes.round_trips == round_trips
               ? &stream->last_nodes
               : NULL;
}

static bool answer_for(struct stream *stream, const struct capture *capture,
                       struct capture_question wanted)
{
    const struct last_nodes *last = last_nodes_of(stream, capture);
    bool wants_nodes = wanted.nodes || wanted.count;
    if ((!capture->graph && wanted.graph) || (wants_nodes && !(last && last->are_known)))
        return false;
    *wanted.status = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (wanted.id)
        *wanted.id = own_id(capture);
    if (wanted.graph)
        *wanted.graph = capture->graph;
    if (wanted.nodes)
        *wanted.nodes = last->nodes;
    if (wanted.nodes && wanted.edges)
        *wanted.edges = last->edges;
    if (wanted.count)
        *wanted.count = last->count;
    return true;
}

// The driver has shown before that such a launch leaves one last node, with a plain edge.
static struct cache_key precedent_key(const uint64_t *launch_kind)
{
    return cache_key_make(CALL_cvNameLastNode, SCOPE_DEVICE, 0, launch_kind, sizeof *launch_kind);
}

static bool answer_locally(CUstream handle, struct capture_question wanted)
{
    state_lock();
    struct stream *stream = stream_find(handle);
    const struct capture *capture = capture_if_sound(capture_of(stream));
    bool is_answered =
        capture ? answer_for(stream, capture, wanted) : stream && !capture_of(stream);
    state_unlock();
    if (is_answered && !capture)
        *wanted.status = CU_STREAM_CAPTURE_STATUS_NONE;
    return is_answered;
}

// No call has waited since the launch, so the program cannot have the driver's name for its node.
static bool name_last_node(CUstream handle)
{
    static const CUgraphEdgeData plain_edge;
    state_lock();
    struct stream *stream = stream_find(handle);
    struct capture *capture = capture_if_sound(capture_of(stream));
    struct last_nodes *last = last_nodes_of(stream, capture);
    struct cache_key key = last ? precedent_key(&last->launch_kind) : (struct cache_key){0};
    uint64_t placeholder = 0;
    if (last && last->launch_kind && cache_has(&key) && capture->graph &&
        capture->named_nodes + 1 < PLACEHOLDERS_PER_CAPTURE) {
        placeholder = placeholder_in(capture->id, ++capture->named_nodes);
        handle_map_put(&latest_placeholders, (uintptr_t)capture->graph, (void *)placeholder);
    }
    state_unlock();
    if (!placeholder)
        return false;
    struct call call;
    call_begin(&call, CALL_cvNameLastNode);
    put_word(&call.message, (uintptr_t)handle);
    put_word(&call.message, placeholder);
    call.stream = handle;
    call.may_defer = true;
    if (call_end(&call, call_send(&call)))
        return false;
    state_lock();
    *last = (struct last_nodes){last->capture,      last->round_trips, 0, true,
                                &last->placeholder, &plain_edge,       1, (CUgraphNode)placeholder};
    state_unlock();
    return true;
}

// A sound capture's id and graph never change. Its last nodes hold until the next call.
static void ask_driver(CUstream handle)
{
    state_lock();
    struct stream *stream = stream_find(handle);
    uint64_t asked = capture_of(stream);
    const struct capture *before = capture_if_sound(asked);
    const struct last_nodes *last = last_nodes_of(stream, before);
    uint64_t launch_kind = last ? last->launch_kind : 0;
    uint64_t last_call = before ? stream->last : 0;
    struct last_nodes got = {asked, round_trips + 1, .are_known = true};
    state_unlock();
    CUstreamCaptureStatus status;
    cuuint64_t id = 0;
    CUgraph graph = NULL;
    if (!before || rpc_cuStreamGetCaptureInfo_v3(handle, &status, &id, &graph, &got.nodes,
                                                 &got.edges, &got.count))
        return;
    state_lock();
    struct capture *capture = capture_if_sound(asked);
    if (capture) {
        capture->is_doubtful = status != CU_STREAM_CAPTURE_STATUS_ACTIVE;
        capture->drivers_id = id;
        capture->graph = graph;
    }
    bool holds = capture && !capture->is_doubtful && stream->last == last_call &&
                 got.round_trips == round_trips && edges_are_plain(got.edges, got.count);
    if (holds)
        stream->last_nodes = got;
    struct cache_key key = precedent_key(&launch_kind);
    state_unlock();
    if (holds && launch_kind && got.count == 1)
        cache_store(&key, NULL, 0);
}

bool capture_status_answer(CUstream handle, struct capture_question wanted)
{
    if (!wanted.status || (wanted.edges && !wanted.nodes) || !may_shortcut())
        return false;
    if (answer_locally(handle, wanted))
        return true;
    if (!(wanted.graph || wanted.nodes || wanted.count))
        return false;
    pthread_mutex_lock(&learning);
    if (!answer_locally(handle, wanted) && !name_last_node(handle))
        ask_driver(handle);
    pthread_mutex_unlock(&learning);
    return answer_locally(handle, wanted);
}

// The newest open capture before that one whose id the driver has not told. Needs the state lock.
static struct capture *unidentified_before(uint64_t id)
{
    struct capture *at = NULL;
    while ((at = capture_next(at)) &&
           (at->id >= id || !at->has_own_id || !at->origin || at->drivers_id))
        ;
    return at;
}

// Needs the state lock, and lets go of it while it asks.
static void learn_drivers_ids(void)
{
    uint64_t asked = UINT64_MAX;
    for (struct capture *capture; (capture = unidentified_before(asked));) {
        CUstream origin = (CUstream)capture->origin;
        CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
        cuuint64_t id = 0;
        asked = capture->id;
        state_unlock();
        rpc_cuStreamGetCaptureInfo_v3(origin, &status, &id, NULL, NULL, NULL, &(size_t){0});
        state_lock();
        capture = unidentified_before(asked + 1);
        if (capture && capture->id == asked && status == CU_STREAM_CAPTURE_STATUS_ACTIVE)
            capture->drivers_id = id;
    }
}

CUresult capture_id_translate(CUresult result, const CUstreamCaptureStatus *status, cuuint64_t *id)
{
    if (result || !id || !status || *status != CU_STREAM_CAPTURE_STATUS_ACTIVE)
        return result;
    state_lock();
    learn_drivers_ids();
    for (const struct capture *at = NULL; (at = capture_next(at));)
        if (at->has_own_id && at->drivers_id == *id)
            *id = own_id(at);
    state_unlock();
    return result;
}
