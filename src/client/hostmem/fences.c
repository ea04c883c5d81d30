#include "client/hostmem/fences.h"

#include <stdlib.h>

#include "client/hostmem/pinned.h"
#include "client/hostmem/remote.h"
#include "client/rpc/waits.h"
#include "client/state/events.h"
#include "client/state/streams.h"

#define FENCE_COUNT (66 * KIB) // more than a slab's largest block holds, so they have pages alone
#define TRIES 64
#define VALUE_STEP 2 // a late upload uses the value before its own too

struct fences {
    _Atomic uint32_t *words;
    size_t next;
    uint32_t values[FENCE_COUNT]; // the last that each word was given to reach
};

void fences_drop_all(struct context *context)
{
    free(context->fences);
    context->fences = NULL;
    context->fence_words = (struct span){0};
}

static void make_fences(struct context *context)
{
    static pthread_mutex_t making = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&making);
    struct fences *fences = context->fences ? NULL : calloc(1, sizeof *fences);
    if (fences && pinned_allocate_internal((void **)&fences->words, sizeof fences->values)) {
        free(fences);
    } else if (fences) {
        state_lock();
        context->fence_words = (struct span){(uintptr_t)fences->words, sizeof fences->values};
        context->fences = fences;
        state_unlock();
    }
    pthread_mutex_unlock(&making);
}

struct fence fence_take(void)
{
    struct context *context = this_thread.context;
    struct fence fence = {0};
    if (!context || !context->usable)
        return fence;
    if (!context->fences)
        make_fences(context);
    state_lock();
    struct fences *fences = context->fences;
    for (int try = 0; fences && !fence.word && try < TRIES; try++) {
        size_t slot = fences->next++ % FENCE_COUNT;
        if (fences->words[slot] == fences->values[slot])
            fence = (struct fence){&fences->words[slot], fences->values[slot] += VALUE_STEP};
    }
    state_unlock();
    return fence;
}

// A late upload's stream writes the value before the fence's own, which the gateway writes.
CUresult fence_follow(struct fence fence, CUstream stream, uint32_t command, struct span bytes)
{
    CUresult result = rpc_cuStreamWriteValue32_v2(
        stream, (uintptr_t)fence.word, fence.value - (command == COMMAND_LATE_UPLOAD), 0);
    if (!result)
        remote_tell((struct memory_command){command, fence.value, (uintptr_t)fence.word, bytes});
    return result;
}

// Programs poll events without timing as they go, and each question would cost a round trip.
static bool wants_fence(CUevent handle, CUstream stream)
{
    if (!connection.remote || this_thread.in_callback || !may_shortcut() ||
        !stream_is_clear_of_captures(stream))
        return false;
    state_lock();
    const struct event *event = event_find(handle);
    const struct stream *found = stream_find(stream);
    bool wants = event && !event->timed && event->context == this_thread.context && found &&
                 found->context == event->context;
    state_unlock();
    return wants;
}

// The fence goes first, so that it has been written whenever the event is complete.
CUresult event_record(CUevent handle, CUstream stream)
{
    struct fence fence = wants_fence(handle, stream) ? fence_take() : (struct fence){0};
    if (!fence.word || fence_follow(fence, stream, COMMAND_DOWNLOAD, (struct span){0}))
        return rpc_cuEventRecord(handle, stream);
    this_thread.record_fence = fence;
    CUresult result = rpc_cuEventRecord(handle, stream);
    this_thread.record_fence.word = NULL;
    return result;
}
