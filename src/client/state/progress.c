#include "client/state/progress.h"

#include "client/state/contexts.h"

_Atomic long host_functions_outstanding;
atomic_bool graphs_have_host_functions;

static uint64_t now = 1;
static uint64_t last_anywhere; // work that belongs to no known stream
static pthread_cond_t work_began = PTHREAD_COND_INITIALIZER;
static bool has_sleeper;

moment progress_now(void)
{
    return (moment){now};
}

bool moment_is_before(moment earlier, moment later)
{
    return earlier.tick < later.tick;
}

static void list_as_busy(struct stream *stream)
{
    struct stream **first = &stream->context->progress.busy;
    if (stream->progress.busy_link)
        return;
    if ((stream->progress.next_busy = *first))
        (*first)->progress.busy_link = &stream->progress.next_busy;
    stream->progress.busy_link = first;
    *first = stream;
}

static void unlist(struct stream *stream)
{
    struct stream_progress *own = &stream->progress;
    if (own->busy_link && (*own->busy_link = own->next_busy))
        own->next_busy->progress.busy_link = own->busy_link;
    own->busy_link = NULL;
}

// A green context shares its work with its primary context in ways that only the driver knows.
struct position progress_add_work(struct stream *stream, bool is_deferred)
{
    now++;
    if (has_sleeper)
        pthread_cond_signal(&work_began);
    if (!stream || stream->context->green) {
        last_anywhere = now;
        return (struct position){.at = {now}};
    }
    struct context *context = stream->context;
    stream->progress.last_work = context->progress.last_work = now;
    if (is_deferred && stream == &context->legacy)
        context->progress.last_queued_on_legacy = now;
    list_as_busy(stream);
    return (struct position){context, stream, {now}};
}

void progress_add_wait(struct stream *stream, struct position awaited)
{
    stream->progress.awaited = awaited;
    stream->progress.awaited_at = now;
}

void progress_add_launch(struct stream *stream)
{
    stream->progress.last_launch = now;
}

void progress_add_device_work(struct stream *stream)
{
    if (!stream->context->green)
        stream->progress.device_work = now;
}

static void finish(struct stream *stream, uint64_t tick)
{
    struct stream_progress *own = &stream->progress;
    own->finished = max_u64(own->finished, tick);
    if (own->last_work <= own->finished)
        unlist(stream);
}

// Finishes each stream whose work is all from before the tick.
static void finish_streams(struct context *context, uint64_t tick, bool only_blocking)
{
    for (struct stream *next, *at = context->progress.busy; at; at = next) {
        next = at->progress.next_busy;
        if (at->progress.last_work <= tick &&
            (!only_blocking || (at->blocking && at != &context->progress.ended)))
            finish(at, tick);
    }
}

static struct stream *stream_at(struct position position)
{
    return position.context && position.stream->progress.began < position.at.tick ? position.stream
                                                                                  : NULL;
}

// Finished work implies that all it waited for has finished too.
void progress_note_position(struct position position)
{
    for (struct stream *stream; (stream = stream_at(position));) {
        struct stream_progress *own = &stream->progress;
        uint64_t on_legacy = position.context->progress.last_queued_on_legacy;
        finish(stream, position.at.tick);
        if (stream == &position.context->legacy && on_legacy <= position.at.tick)
            finish_streams(position.context, on_legacy, true);
        if (stream->blocking && own->device_work <= position.at.tick)
            finish(&position.context->legacy, own->device_work);
        if (own->awaited_at > position.at.tick)
            break;
        position = own->awaited;
        own->awaited.context = NULL;
    }
}

void progress_note_news(struct context *context, moment asked, enum news news)
{
    if (news == NEWS_OF_WAIT)
        context->progress.waited = max_u64(context->progress.waited, asked.tick);
    else
        context->progress.queried = ++now;
}

void progress_note_stream(struct stream *stream, moment asked, enum news news)
{
    progress_note_position((struct position){stream->context, stream, asked});
    progress_note_news(stream->context, asked, news);
}

void progress_note_context(struct context *context, moment asked, enum news news)
{
    context->progress.finished = max_u64(context->progress.finished, asked.tick);
    finish_streams(context, asked.tick, false);
    progress_note_news(context, asked, news);
}

void progress_note_small_upload(struct stream *stream, moment before)
{
    if (now == before.tick + 1 && stream->progress.last_work == now)
        stream->progress.small_upload = now;
}

void progress_note_copy_and_wait(struct stream *stream, moment before)
{
    if (now == before.tick + 2)
        progress_note_stream(stream, progress_now(), NEWS_OF_WAIT);
}

// The one that stands for ended streams holds whatever work this one had in an earlier record.
void progress_begin_stream(struct stream *stream, bool may_have_work)
{
    const struct stream *ended = &stream->context->progress.ended;
    stream->progress = (struct stream_progress){.began = now++};
    if (may_have_work && ended->progress.busy_link) {
        stream->progress.last_work = stream->progress.last_launch = ended->progress.last_work;
        list_as_busy(stream);
    }
}

void progress_end_stream(struct stream *stream)
{
    struct stream *ended = &stream->context->progress.ended;
    if (stream->progress.busy_link) {
        ended->progress.last_work = max_u64(ended->progress.last_work, stream->progress.last_work);
        ended->progress.last_launch = ended->progress.last_work;
        list_as_busy(ended);
    }
    unlist(stream);
    stream->progress.began = UINT64_MAX;
}

void progress_end_context(struct context *context)
{
    progress_note_context(context, progress_now(), NEWS_OF_QUERY);
}

static uint64_t finished_on(const struct stream *stream)
{
    return max_u64(stream->progress.finished, stream->context->progress.finished);
}

struct position stream_position(struct stream *stream)
{
    return stream && !stream->context->green
               ? (struct position){stream->context, stream, {stream->progress.last_work}}
               : (struct position){.at = {now}};
}

bool position_is_reached(struct position position)
{
    if (!position.context)
        return all_is_idle_except(NULL);
    const struct stream *stream = stream_at(position);
    return stream ? finished_on(stream) >= position.at.tick
                  : !position.context->progress.ended.progress.busy_link ||
                        position.context->progress.finished >= position.at.tick;
}

// Whether a stream that this one is implicitly ordered with has work outstanding from after `tick`.
static bool follows_work_after(const struct stream *stream, uint64_t tick)
{
    const struct context *context = stream->context;
    const struct stream *legacy = &context->legacy;
    if (stream != legacy)
        return stream->blocking && legacy->progress.busy_link && legacy->progress.last_work > tick;
    for (const struct stream *at = context->progress.busy; at; at = at->progress.next_busy)
        if (at != legacy && at->blocking && at->progress.last_work > tick)
            return true;
    return false;
}

bool stream_has_work(const struct stream *stream)
{
    return stream->progress.busy_link;
}

bool stream_is_idle(const struct stream *stream)
{
    uint64_t finished = finished_on(stream);
    return !stream->progress.busy_link && last_anywhere <= finished &&
           !follows_work_after(stream, finished);
}

bool context_is_idle(const struct context *context)
{
    return !context->progress.busy && last_anywhere <= context->progress.finished;
}

bool all_is_idle_except(const struct stream *stream)
{
    for (struct context *at = NULL; (at = context_next(at));) {
        const struct stream *busy = at->progress.busy;
        if (last_anywhere > at->progress.finished ||
            (busy && (busy != stream || busy->progress.next_busy)))
            return false;
    }
    return true;
}

bool launches_are_finished(void)
{
    for (struct context *at = NULL; (at = context_next(at));) {
        if (last_anywhere > at->progress.finished)
            return false;
        for (const struct stream *busy = at->progress.busy; busy; busy = busy->progress.next_busy)
            if (busy->progress.last_launch > finished_on(busy))
                return false;
    }
    return true;
}

bool stream_has_only_small_uploads(const struct stream *stream)
{
    return stream->progress.busy_link &&
           stream->progress.small_upload == stream->progress.last_work &&
           last_anywhere < stream->progress.last_work && !follows_work_after(stream, 0);
}

bool stream_starts_at_once(const struct stream *stream)
{
    uint64_t cleared = max_u64(stream->context->progress.finished, stream->progress.device_work);
    return stream_has_only_small_uploads(stream) ||
           (!stream->progress.busy_link && last_anywhere <= cleared &&
            !follows_work_after(stream, 0));
}

bool context_has_news_since_wait(const struct context *context)
{
    return context->progress.queried > context->progress.waited;
}

bool context_has_work_since_wait(const struct context *context)
{
    return max_u64(context->progress.last_work, last_anywhere) > context->progress.waited ||
           context_has_news_since_wait(context);
}

bool progress_await_work(void)
{
    state_lock();
    bool sleeps = all_is_idle_except(NULL);
    for (has_sleeper = true; all_is_idle_except(NULL);)
        pthread_cond_wait(&work_began, &state_mutex);
    has_sleeper = false;
    state_unlock();
    return sleeps;
}
