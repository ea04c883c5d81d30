#include "client/fences.h"

#include <stdlib.h>

#include "client/pinned.h"
#include "client/remote.h"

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

bool is_fence(CUdeviceptr address)
{
    state_lock();
    const struct fences *fences = this_thread.context ? this_thread.context->fences : NULL;
    bool found = fences && address - (uintptr_t)fences->words < sizeof fences->values;
    state_unlock();
    return found;
}

CUresult fence_follow(struct fence fence, CUstream stream, struct span download)
{
    CUresult result = rpc_cuStreamWriteValue32_v2(stream, (uintptr_t)fence.word, fence.value, 0);
    if (!result)
        remote_tell((struct note){NOTE_DOWNLOAD, fence.value, (uintptr_t)fence.word, download});
    return result;
}
