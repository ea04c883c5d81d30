#include "client/rpc/waits.h"

#include "base/clock.h"
#include "client/rpc/order.h"
#include "client/state/captures.h"
#include "client/state/events.h"

#define FENCE_TRUST_NS (250 * NS_PER_MS)

_Atomic unsigned memory_needs_replies;

// Needs the state lock.
static bool may_answer(void)
{
    return may_shortcut() && !this_thread.in_callback && !captures_restrict_thread();
}

bool stream_is_clear_of_captures(CUstream handle)
{
    if (!captures_are_open())
        return true;
    state_lock();
    bool is_clear = !capture_of(stream_find(handle)) && !captures_restrict_thread();
    state_unlock();
    return is_clear;
}

bool stream_is_capturing(CUstream handle)
{
    if (!captures_are_open())
        return false;
    state_lock();
    uint64_t may_be = capture_of(stream_find(handle));
    bool is = capture_if_sound(may_be);
    state_unlock();
    if (is)
        return true;
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    return may_be && !rpc_cuStreamIsCapturing(handle, &status) && status;
}

// order.c decides whether it is deferred.
static CUresult send_stream_wait(CUstream handle, bool may_defer)
{
    struct call call;
    call_begin(&call, CALL_cuStreamSynchronize);
    put_word(&call.message, (uintptr_t)handle);
    call.stream = handle;
    call.may_defer = may_defer;
    return call_end(&call, call_send(&call));
}

CUresult stream_await(CUstream handle, enum news news)
{
    bool waits = news == NEWS_OF_WAIT;
    state_lock();
    moment asked = progress_now();
    const struct stream *stream = stream_find(handle);
    bool is_known = stream && may_answer() && !capture_of(stream);
    bool is_idle = is_known && stream_is_idle(stream);
    bool is_done = is_idle && !(waits && context_has_work_since_wait(stream->context));
    bool is_queued =
        is_known && !waits && stream_has_work(stream) && !sequence_is_taken(stream->last);
    state_unlock();
    if (is_done || is_queued)
        return is_done ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
    CUresult result = waits ? send_stream_wait(handle, is_known) : rpc_cuStreamQuery(handle);
    state_lock();
    struct stream *finished = result ? NULL : stream_find(handle);
    if (finished)
        progress_note_stream(finished, asked, news);
    state_unlock();
    return result;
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

// CUDA_ERROR_UNKNOWN if only the driver can tell. Needs the state lock.
static CUresult event_state(struct event *event, bool waits)
{
    if (!event || event->capture || !may_answer())
        return CUDA_ERROR_UNKNOWN;
    if (event_is_complete(event))
        return CUDA_SUCCESS;
    bool has_fence = event->fence.word && event_position(event).context;
    if (has_fence && fence_is_reached(event->fence)) {
        if (memory_needs_replies)
            return CUDA_ERROR_UNKNOWN;
        event_note_complete(event, progress_now(), NEWS_OF_QUERY);
        return CUDA_SUCCESS;
    }
    return !waits && (!sequence_is_taken(event->recorded) || (has_fence && trusts_fence(event)))
               ? CUDA_ERROR_NOT_READY
               : CUDA_ERROR_UNKNOWN;
}

static CUresult await_event(CUevent handle, enum news news, bool owes_effects)
{
    bool waits = news == NEWS_OF_WAIT;
    state_lock();
    struct event *event = event_find(handle);
    CUresult result = event_state(event, waits);
    if (!result && owes_effects && context_has_news_since_wait(event->context))
        result = CUDA_ERROR_UNKNOWN;
    moment asked = progress_now();
    state_unlock();
    if (result != CUDA_ERROR_UNKNOWN)
        return result;
    result = waits ? rpc_cuEventSynchronize(handle) : rpc_cuEventQuery(handle);
    state_lock();
    if (!result && (event = event_find(handle)))
        event_note_complete(event, asked, news);
    state_unlock();
    return result;
}

CUresult event_await(CUevent handle, enum news news)
{
    return await_event(handle, news, news == NEWS_OF_WAIT);
}

CUresult event_await_own(CUevent handle)
{
    return await_event(handle, NEWS_OF_WAIT, false);
}

static CUresult ask_about_context(CUresult (*ask)(void), moment asked, enum news news)
{
    CUresult result = ask();
    state_lock();
    if (!result && this_thread.context)
        progress_note_context(this_thread.context, asked, news);
    state_unlock();
    return result;
}

// The driver refuses it during any capture in the context.
CUresult context_await(void)
{
    const struct context *context = this_thread.context;
    state_lock();
    moment asked = progress_now();
    bool is_done = context && context->usable && may_answer() && !captures_are_open() &&
                   context_is_idle(context) && !context_has_work_since_wait(context);
    state_unlock();
    return is_done ? CUDA_SUCCESS : ask_about_context(rpc_cuCtxSynchronize, asked, NEWS_OF_WAIT);
}

CUresult contexts_drain(void)
{
    struct context *current = this_thread.context;
    CUresult first_error = CUDA_SUCCESS;
    state_lock();
    for (struct context *at = NULL; (at = context_next(at));) {
        if (context_is_idle(at) && may_shortcut())
            continue;
        moment asked = progress_now();
        state_unlock();
        this_thread.context = at;
        CUresult result = ask_about_context(rpc_cvDrain, asked, NEWS_OF_QUERY);
        // Another context's fault is not this call's.
        if (!first_error && (at == current || result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED))
            first_error = result;
        state_lock();
    }
    state_unlock();
    this_thread.context = current;
    return first_error;
}
