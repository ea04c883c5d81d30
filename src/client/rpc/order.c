#include "client/rpc/order.h"

#include "client/rpc/channels.h"
#include "client/state/allocations.h"
#include "client/state/captures.h"
#include "client/state/events.h"

// The latest deferred call that belongs to no one stream: an attribute, a wait, or a graph, which
// may use any event. Every call that follows anything follows this.
static uint64_t barrier;

// The latest deferred call that began or ended a capture. It decides what the driver allows any
// other call.
static uint64_t capture_barrier;

static _Atomic unsigned waits_under_way;
uint64_t round_trips;

static void follow_number(struct call *call, struct channel *own, unsigned channel, uint64_t number)
{
    if (channel != own->number && number > own->followed[channel]) {
        own->followed[channel] = number;
        put_word(&call->message, sequence_make(channel, number));
    }
}

static void follow_sequence(struct call *call, struct channel *own, uint64_t sequence)
{
    follow_number(call, own, sequence_channel(sequence), sequence_number(sequence));
}

static void follow_all(struct call *call, struct channel *own)
{
    for (unsigned channel = 0; channel < channel_count; channel++)
        follow_number(call, own, channel, channel_progress[channel].deferred);
}

// The latest call on a stream follows those before it, so it stands for them all.
static void follow_stream(struct call *call, struct channel *own, const struct stream *stream)
{
    const struct stream *legacy = &stream->context->legacy;
    follow_sequence(call, own, stream->last);
    if (stream == legacy)
        for (unsigned channel = 0; channel < channel_count; channel++)
            follow_number(call, own, channel, channel_progress[channel].blocking);
    else if (stream->blocking)
        follow_sequence(call, own, legacy->last);
}

static bool records_event(const struct call *call)
{
    return call->number == CALL_cuEventRecord || call->number == CALL_cuEventRecordWithFlags;
}

static bool names_event(const struct call *call)
{
    return call->event || records_event(call) || call->number == CALL_cuStreamWaitEvent;
}

// Only later calls can see a small upload, and they all follow the wait. That fails if the program
// can release other work without a call: through a host function, or through host memory, which a
// local GPU can always reach.
static bool wait_may_be_deferred(const struct stream *stream)
{
    const struct remote_page *page = connection.remote;
    return stream && stream_has_only_small_uploads(stream) && !shares_with_other_processes &&
           !context_has_news_since_wait(stream->context) &&
           (all_is_idle_except(stream) ||
            (page && !work_may_await_host_function() && !remote_may_have_coherent_memory(page)));
}

// A stream joins a capture by waiting for one of its events.
static uint64_t capture_entered(const struct call *call, const struct stream *stream,
                                const struct event *event)
{
    uint64_t own = capture_of(stream);
    if (call->number != CALL_cuStreamWaitEvent)
        return own;
    return event && event->context == call->thread->context && (!own || own == event->capture)
               ? event->capture
               : 0;
}

static bool driver_would_accept(const struct call *call, const struct stream *stream,
                                const struct event *event)
{
    const struct context *context = call->thread->context;
    bool suits_capture = call->is_captured ? call_traits[call->number].is_capturable
                                           : !call->only_if_captured &&
                                                 (!call->may_be_captured ||
                                                  call->number == CALL_cuStreamBeginCapture_v2);
    if (!call->may_defer || !suits_capture || !may_shortcut() || !context || !context->usable ||
        context->synchronous || (stream && stream->context != context))
        return false;
    if (call->number == CALL_cuStreamSynchronize)
        return wait_may_be_deferred(stream) && !captures_restrict_thread();
    if (call->number == CALL_cvEndCaptureAs) // one of those may be spoiling it
        return call->is_captured && !waits_under_way;
    if (call->number == CALL_cuMemFreeAsync)
        return !captures_restrict_thread();
    if (!event)
        return true;
    return records_event(call) ? event->context == context : !event->capture || call->is_captured;
}

static uint64_t defer(struct call *call, struct channel *own, struct stream *stream,
                      struct event *event)
{
    struct channel_progress *progress = &channel_progress[own->number];
    uint64_t sequence = sequence_make(own->number, ++progress->deferred);
    call->deferred = true;
    if (stream) {
        stream->last = sequence;
        if (stream->blocking)
            progress->blocking = progress->deferred;
    }
    if (event) {
        event->last = sequence;
        if (records_event(call))
            event->recorded = sequence;
    }
    return sequence;
}

// What the call names, as far as there are records of it.
struct subjects {
    bool has_stream;
    struct stream *stream;
    struct event *event;
};

// A call that may start work and names no stream puts it on a default one.
static struct subjects subjects_of(const struct call *call, enum order order)
{
    const struct call_traits *traits = &call_traits[call->number];
    bool has_stream = traits->effect == EFFECT_WORK ? traits->order != ORDER_NONE
                                                    : order == ORDER_STREAM && !call->event;
    return (struct subjects){has_stream, has_stream ? stream_find(call->stream) : NULL,
                             event_find(call->event)};
}

static void order_in_stream(struct call *call, struct channel *own, struct subjects named)
{
    if ((named.has_stream && !named.stream) || (names_event(call) && !named.event)) {
        follow_all(call, own);
        return;
    }
    follow_sequence(call, own, barrier);
    if (named.stream)
        follow_stream(call, own, named.stream);
    if (named.event)
        follow_sequence(call, own, named.event->last);
    if (!call->message.failed && driver_would_accept(call, named.stream, named.event)) {
        uint64_t sequence = defer(call, own, named.stream, named.event);
        barrier = call_traits[call->number].effect == EFFECT_SYNC ? sequence : barrier;
    }
}

static void order_after_all(struct call *call, struct channel *own, struct subjects named)
{
    follow_all(call, own);
    if (!call->message.failed && (named.stream || !named.has_stream) &&
        driver_would_accept(call, named.stream, NULL))
        barrier = defer(call, own, named.stream, NULL);
    if (call->deferred &&
        (call->number == CALL_cuStreamBeginCapture_v2 || call->number == CALL_cvEndCaptureAs))
        capture_barrier = barrier;
}

// A call that waits may fail, so only a deferred one says what an event now stands for.
static void note_use_of_event(const struct call *call, struct subjects named, struct position here)
{
    struct event *event = named.event;
    uint64_t capture = call->may_be_captured ? capture_of(named.stream) : 0;
    if (!call->deferred && (capture || (event && event->capture)))
        captures_doubt();
    if (call->number == CALL_cuStreamWaitEvent) {
        if (!event || event->capture)
            capture_join(named.stream, event ? event->capture : ANY_CAPTURE);
        else if (call->deferred)
            progress_add_wait(named.stream, event_position(event));
    } else if (!records_event(call)) { // a launch, which may name more, or a whole context
        events_note_unknown_records();
        if (call->may_be_captured)
            captures_lose_track();
    } else if (event && call->deferred && !capture) {
        event_note_record(event, here, 0, call->thread->record_fence);
    } else if (event) {
        // If the call fails, the event stays in the capture that it was in.
        if (!call->deferred && event->capture && event->capture != capture &&
            capture_is_open(event->capture))
            capture = ANY_CAPTURE;
        event_note_record(event, (struct position){.at = here.at}, capture, (struct fence){0});
    }
}

static bool may_run_kernel(const struct call *call)
{
    return call_traits[call->number].residency == RESIDENCY_NEEDED && !records_event(call) &&
           call->number != CALL_cuStreamWaitEvent && call->number != CALL_cuStreamWriteValue32_v2 &&
           call->number != CALL_cvCopy;
}

static void note_effects(const struct call *call, struct subjects named)
{
    const struct call_traits *traits = &call_traits[call->number];
    if (traits->effect == EFFECT_WORK && named.has_stream) {
        struct position here =
            progress_add_work(traits->any_stream ? NULL : named.stream, call->deferred);
        if (named.stream && may_run_kernel(call))
            progress_add_launch(named.stream);
        if (names_event(call))
            note_use_of_event(call, named, here);
        else if (call->number == CALL_cuGraphLaunch)
            events_note_unknown_records();
        else if (call->deferred && traits->is_capturable && !call->may_be_captured)
            progress_add_device_work(named.stream);
    }
    if (traits->forget)
        scope_change(traits->forget);
}

static void note_captured_work(struct capture *capture, struct stream *stream,
                               const struct call *call, size_t arguments_end)
{
    if (call->number == CALL_cvEndCapture || call->number == CALL_cvEndCaptureAs)
        return;
    if (stream)
        stream->last_nodes = (struct last_nodes){
            capture->id, round_trips, .launch_kind = call->deferred ? call->launch_kind : 0};
    capture->is_chain &= call->launch_kind && (uintptr_t)call->stream == capture->origin;
    capture->chain_length++;
    const size_t start = sizeof(struct request_header);
    uint64_t hash = hash_word(hash_word(capture->outline, call->number), (uintptr_t)call->stream);
    hash = call->outline ? hash_word(hash, call->outline)
                         : hash_bytes(hash, call->message.bytes + start, arguments_end - start);
    capture->outline = capture->outline && call->deferred ? hash | 1 : 0;
}

void order_call(struct call *call)
{
    struct channel *own = call->thread->channel;
    // A callback holds up its stream, and with it perhaps the deferred calls of any channel.
    enum order order = call->thread->in_callback && !call->may_defer
                           ? ORDER_NONE
                           : call_traits[call->number].order;
    state_lock();
    struct subjects named = subjects_of(call, order);
    call->may_be_captured = named.has_stream && capture_of(named.stream);
    struct capture *capture =
        named.has_stream && captures_are_open()
            ? capture_if_sound(capture_entered(call, named.stream, named.event))
            : NULL;
    size_t arguments_end = call->message.size;
    call->is_captured = capture;
    if (!call->thread->in_callback)
        follow_sequence(call, own, capture_barrier);
    if (order == ORDER_STREAM)
        order_in_stream(call, own, named);
    else if (order == ORDER_ALL)
        order_after_all(call, own, named);
    if (!call->deferred) {
        waits_under_way++;
        round_trips += !call_traits[call->number].remember;
    }
    if (capture && call_traits[call->number].effect == EFFECT_WORK)
        note_captured_work(capture, named.stream, call, arguments_end);
    note_effects(call, named);
    if (call->number == CALL_cuEventDestroy_v2)
        event_drop(call->event);
    state_unlock();
}

void order_call_returned(const struct call *call)
{
    state_lock();
    note_effects(call, subjects_of(call, ORDER_NONE));
    state_unlock();
}

void order_call_failed(const struct call *call, CUresult result)
{
    state_lock();
    if (call->may_be_captured || call->event || error_is_about_capture(result))
        captures_doubt();
    state_unlock();
}

void order_call_ended(void)
{
    waits_under_way--;
}

bool sequence_is_taken(uint64_t sequence)
{
    return !sequence ||
           counter_read(&channel_progress[sequence_channel(sequence)].channel->end.memory->taken) >=
               sequence_number(sequence);
}
