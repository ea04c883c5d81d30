#include "client/state/captures.h"

#include <stdlib.h>

static struct capture *_Atomic open_captures;
static bool lost_track; // until none is open

bool captures_are_open(void)
{
    return open_captures;
}

struct capture *capture_open(CUstream origin, CUstreamCaptureMode mode, bool *would_begin)
{
    static uint64_t last_id;
    struct capture *capture = malloc(sizeof *capture);
    state_lock();
    const struct stream *stream = stream_find(origin);
    *would_begin = stream && (uintptr_t)origin > (uintptr_t)CU_STREAM_PER_THREAD &&
                   !capture_of(stream) && !stream->context->green &&
                   (unsigned)mode <= CU_STREAM_CAPTURE_MODE_RELAXED;
    if (capture) {
        *capture = (struct capture){.next = open_captures,
                                    .id = ++last_id,
                                    .context = stream ? stream->context : NULL,
                                    .thread = &this_thread,
                                    .mode = mode,
                                    .is_doubtful = !*would_begin,
                                    .outline = 1,
                                    .nodes_clock = clocks.scopes[SCOPE_NODES],
                                    .is_chain = true,
                                    .has_own_id = *would_begin};
        open_captures = capture;
    }
    state_unlock();
    return capture;
}

static void close_one(struct capture *capture)
{
    struct capture *first = open_captures;
    struct capture **link = &first;
    while (*link != capture)
        link = &(*link)->next;
    *link = capture->next;
    open_captures = first;
    lost_track &= first != NULL;
    free(capture);
}

CUresult capture_settle(struct capture *capture, CUstream origin, CUresult result)
{
    state_lock();
    struct stream *stream = stream_find(origin);
    capture->origin = stream_identity(origin);
    if (result)
        close_one(capture);
    else if (stream)
        stream->capture = capture->id;
    state_unlock();
    return result;
}

uint64_t capture_outline(const struct capture *capture)
{
    bool is_known = capture && capture_if_sound(capture->id) &&
                    capture->nodes_clock == clocks.scopes[SCOPE_NODES];
    return is_known ? capture->outline : 0;
}

uint64_t capture_close(CUstream origin)
{
    state_lock();
    struct capture *oldest = NULL; // another thread may have begun the next one already
    for (struct capture *at = open_captures; at; at = at->next)
        oldest = at->origin && at->origin == stream_identity(origin) ? at : oldest;
    uint64_t outline = capture_outline(oldest);
    if (oldest)
        close_one(oldest);
    state_unlock();
    return outline;
}

struct capture *capture_next(const struct capture *capture)
{
    return capture ? capture->next : open_captures;
}

void captures_close_all(const struct context *context)
{
    for (struct capture *next, *at = open_captures; at; at = next) {
        next = at->next;
        if (at->origin && at->context == context)
            close_one(at);
    }
}

// A call on the legacy stream fails while a blocking stream captures, and a per-thread stream's
// record does not outlast a change of context.
uint64_t capture_of(const struct stream *stream)
{
    if (!open_captures)
        return 0;
    if (lost_track || !stream || stream == &stream->context->legacy ||
        stream == this_thread.own_stream)
        return ANY_CAPTURE;
    uint64_t found = 0;
    for (const struct capture *at = open_captures; at; at = at->next) {
        if (!at->origin)
            return ANY_CAPTURE;
        found = at->id == stream->capture ? at->id : found;
    }
    return found;
}

bool capture_is_open(uint64_t capture)
{
    const struct capture *at = open_captures;
    while (at && at->id != capture && capture != ANY_CAPTURE)
        at = at->next;
    return at;
}

struct capture *capture_if_sound(uint64_t capture)
{
    struct capture *at = lost_track ? NULL : open_captures;
    while (at && at->id != capture)
        at = at->next;
    return at && !at->is_doubtful ? at : NULL;
}

void captures_doubt(void)
{
    for (struct capture *at = open_captures; at; at = at->next)
        at->is_doubtful = true;
}

void captures_lose_track(void)
{
    lost_track = open_captures;
}

void capture_join(struct stream *stream, uint64_t capture)
{
    uint64_t own = capture_of(stream);
    if (stream && capture != ANY_CAPTURE && (!own || own == capture))
        stream->capture = capture;
    else
        captures_lose_track();
}

bool captures_restrict_thread(void)
{
    const struct capture *at = open_captures;
    while (at && at->mode == CU_STREAM_CAPTURE_MODE_RELAXED)
        at = at->next;
    return at && this_thread.capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED;
}
