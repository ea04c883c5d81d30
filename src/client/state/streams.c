#include "client/state/streams.h"

#include <stdlib.h>

#include "base/handle_map.h"

static struct handle_map streams;
static struct stream *spares; // records are never freed, since positions point to them

static struct stream *begin(struct context *context, bool blocking, bool may_have_work)
{
    struct stream *stream = spares ? spares : malloc(sizeof *stream);
    if (!stream)
        return NULL;
    spares = spares ? spares->next_spare : NULL;
    *stream = (struct stream){.context = context, .blocking = blocking};
    progress_begin_stream(stream, may_have_work);
    return stream;
}

static void end(struct stream *stream)
{
    if (!stream)
        return;
    progress_end_stream(stream);
    stream->next_spare = spares;
    spares = stream;
}

void stream_drop_own(void)
{
    end(this_thread.own_stream);
    this_thread.own_stream = NULL;
}

struct stream *stream_find(CUstream handle)
{
    assert(this_thread.holds_state_lock);
    struct thread *thread = &this_thread;
    if ((uintptr_t)handle > (uintptr_t)CU_STREAM_PER_THREAD)
        return handle_map_get(&streams, (uintptr_t)handle);
    if (!thread->context || !thread->context->usable)
        return NULL;
    if (!stream_is_per_thread(handle))
        return &thread->context->legacy;
    if (!thread->channel) // its end drops the record
        return NULL;
    if (thread->own_stream && thread->own_stream->context != thread->context)
        stream_drop_own();
    if (!thread->own_stream)
        thread->own_stream = begin(thread->context, true, thread->has_own_stream);
    thread->has_own_stream = true;
    return thread->own_stream;
}

void stream_drop(CUstream handle)
{
    end(handle_map_take(&streams, (uintptr_t)handle));
}

static bool drop_if_in(void *stream, void *context)
{
    if (((struct stream *)stream)->context != context)
        return false;
    end(stream);
    return true;
}

void streams_drop_all(struct context *context)
{
    handle_map_sweep(&streams, drop_if_in, context);
    memset(context->stream_pools, 0, sizeof context->stream_pools);
    context->streams_made = 0;
}

CUresult stream_track(CUresult result, const CUstream *handle, unsigned flags,
                      struct context *context)
{
    if (result || !context)
        return result;
    state_lock();
    stream_drop(*handle);
    struct stream *stream = begin(context, !(flags & CU_STREAM_NON_BLOCKING), false);
    if (stream && !handle_map_put(&streams, (uintptr_t)*handle, stream))
        end(stream);
    state_unlock();
    return result;
}
