#include "client/remote_copies.h"

#include "client/copies.h"
#include "client/fences.h"
#include "client/mirrors.h"
#include "client/remote.h"

// Up to here the bytes travel ahead of the call. More go beside the calls, and only the copy's own
// stream waits for them.
#define LEADING_BYTES (128 * KIB)
// A larger copy is cut up, so that the GPU copies one stretch while another crosses the link.
#define STRETCH_BYTES (16 * MIB)
#define MOST_STRETCHES                                                                             \
    16 // or one copy could fill the driver's queue, which would block the channel

static bool is_sure_to_be_accepted(const struct linear_copy *copy)
{
    struct linear_copy queued = *copy;
    queued.async = true;
    return can_defer_copy(&queued, NULL, NULL);
}

static CUresult prepare_upload(struct span bytes, CUstream stream, bool late)
{
    struct fence fence = late || bytes.size > LEADING_BYTES ? fence_take() : (struct fence){0};
    CUdeviceptr word = (uintptr_t)fence.word;
    if (late && !word)
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result =
        late ? rpc_cuStreamWriteValue32_v2(stream, word, fence.value - 1, 0) : CUDA_SUCCESS;
    if (result)
        return result;
    remote_tell((struct note){late ? NOTE_LATE_UPLOAD : NOTE_UPLOAD, fence.value, word, bytes});
    return word ? rpc_cuStreamWaitValue32_v2(stream, word, fence.value, CU_STREAM_WAIT_VALUE_GEQ)
                : CUDA_SUCCESS;
}

static CUresult copy_stretch(struct linear_copy copy, CUstream stream, bool from_host, bool late,
                             bool to_host)
{
    struct fence fence = to_host ? fence_take() : (struct fence){0};
    if (to_host && !fence.word) { // the mirror needs none
        remote_expose((struct span){copy.to, copy.size});
        to_host = false;
    }
    struct span source = {copy.from, copy.size};
    CUresult result = from_host ? prepare_upload(source, stream, late) : CUDA_SUCCESS;
    // The fence has to be in the stream before the wait, or it would cost a second round trip.
    bool waits_afterwards = to_host && !copy.async;
    copy.async |= to_host;
    if (!result)
        result = rpc_cvCopy(copy, stream, NULL, NULL);
    if (!result && to_host)
        result = fence_follow(fence, stream, (struct span){copy.to, copy.size});
    return !result && waits_afterwards ? client_cuStreamSynchronize(stream) : result;
}

CUresult copy_remote(struct linear_copy copy, CUstream stream, enum host_source source,
                     bool to_host)
{
    state_lock();
    bool late = source == PROGRAMS_SOURCE && this_thread.context &&
                (mirrors_are_strict() || work_may_await_program());
    state_unlock();
    size_t step = larger(round_up(copy.size / MOST_STRETCHES, MIB), STRETCH_BYTES);
    // Each late stretch would cost a round trip, and a refused copy must move nothing.
    bool may_cut = !late && copy.size > step && is_sure_to_be_accepted(&copy);
    for (; may_cut && copy.size > step; copy.to += step, copy.from += step, copy.size -= step) {
        struct linear_copy stretch = copy;
        stretch.size = step;
        stretch.async = true;
        CUresult result = copy_stretch(stretch, stream, source, false, to_host);
        if (result)
            return result;
    }
    return copy_stretch(copy, stream, source, late, to_host);
}
