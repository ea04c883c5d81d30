#include "client/order.h"

#include "client/channels.h"
#include "client/events.h"
#include "client/streams.h"

// The latest deferred call that belongs to no one stream: an attribute, a wait, or a graph, which
// may use any event. Every call that follows anything follows this.
static uint64_t barrier;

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

static bool driver_would_accept(const struct call *call, const struct stream *stream,
                                const struct event *event)
{
    const struct context *context = call->thread->context;
    if (!call->may_defer || open_captures || !may_shortcut() || !context || !context->usable ||
        context->synchronous || (stream && stream->context != context))
        return false;
    // Another thread may just have added work, and all later calls would wait for that too.
    if (call->number == CALL_cuStreamSynchronize)
        return stream && stream->uploading_at == clocks.work;
    if (!event)
        return true;
    return records_event(call) ? event->context == context : !event->captured;
}

// Any other work moves the clock, which ends the run. A per-thread stream's record outlives it.
static void note_if_alone(const struct call *call, struct stream *stream)
{
    bool was_alone = stream->alone_at == clocks.work || stream->context->idle_at == clocks.work;
    if (was_alone && call_traits[call->number].effect == EFFECT_WORK &&
        !stream_is_per_thread(call->stream))
        stream->alone_at = clocks.work + 1;
}

static uint64_t defer(struct call *call, struct channel *own, struct stream *stream,
                      struct event *event)
{
    struct channel_progress *progress = &channel_progress[own->number];
    uint64_t sequence = sequence_make(own->number, ++progress->deferred);
    call->deferred = true;
    if (stream) {
        stream->last = sequence;
        note_if_alone(call, stream);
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

static void order_in_stream(struct call *call, struct channel *own)
{
    const struct call_traits *traits = &call_traits[call->number];
    // An event's query, wait or destruction has no stream.
    bool has_stream = !call->event || traits->effect == EFFECT_WORK;
    struct stream *stream = has_stream ? stream_find(call->stream) : NULL;
    struct event *event = event_find(call->event);
    if ((has_stream && !stream) || (names_event(call) && !event)) {
        follow_all(call, own);
    } else {
        follow_sequence(call, own, barrier);
        if (stream)
            follow_stream(call, own, stream);
        if (event)
            follow_sequence(call, own, event->last);
        if (!call->message.failed && driver_would_accept(call, stream, event)) {
            uint64_t sequence = defer(call, own, stream, event);
            barrier = traits->effect == EFFECT_SYNC ? sequence : barrier;
        }
    }
    if (event && records_event(call)) {
        event->complete_at = 0;
        event->captured = open_captures;
        event->fence = call->deferred ? call->thread->record_fence : (struct fence){0};
        event->fence_at = clocks.untracked;
        event->ask_after = 0;
    }
}

static void order_after_all(struct call *call, struct channel *own)
{
    follow_all(call, own);
    if (!call->may_defer || call->message.failed)
        return;
    bool has_stream = call_traits[call->number].effect == EFFECT_WORK;
    struct stream *stream = has_stream ? stream_find(call->stream) : NULL;
    if ((stream || !has_stream) && driver_would_accept(call, stream, NULL))
        barrier = defer(call, own, stream, NULL);
}

static void mark_busy(struct context *context)
{
    if (context && !context->busy && context->usable)
        context_set_busy(context, true);
}

static void advance_clocks(const struct call *call)
{
    const struct call_traits *traits = &call_traits[call->number];
    if (traits->effect == EFFECT_WORK) {
        mark_busy(call->thread->context);
        // Only a call that waits can name another context's stream.
        const struct stream *stream = call->deferred ? NULL : stream_find(call->stream);
        if (stream)
            mark_busy(stream->context);
        clocks.work++;
        clocks.untracked += (call->event && !call->deferred) || call->number == CALL_cuGraphLaunch;
    }
    if (traits->forget)
        scope_change(traits->forget);
}

void order_call(struct call *call)
{
    struct channel *own = call->thread->channel;
    // A callback holds up its stream, and with it perhaps the deferred calls of any channel.
    enum order order = call->thread->in_callback && !call->may_defer
                           ? ORDER_NONE
                           : call_traits[call->number].order;
    state_lock();
    if (order == ORDER_STREAM)
        order_in_stream(call, own);
    else if (order == ORDER_ALL)
        order_after_all(call, own);
    if (call->number == CALL_cuEventDestroy_v2)
        event_drop(call->event);
    advance_clocks(call);
    state_unlock();
}

void order_call_returned(const struct call *call)
{
    state_lock();
    advance_clocks(call);
    state_unlock();
}

bool sequence_is_taken(uint64_t sequence)
{
    return !sequence ||
           beacon_read(&channel_progress[sequence_channel(sequence)].channel->end.memory->taken) >=
               sequence_number(sequence);
}
