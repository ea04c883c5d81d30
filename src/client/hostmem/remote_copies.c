#include "client/hostmem/remote_copies.h"

#include "client/hostmem/fences.h"
#include "client/hostmem/mirror.h"
#include "client/hostmem/remote.h"
#include "client/rpc/waits.h"
#include "client/state/streams.h"

// Up to here the bytes travel ahead of the call. More go beside the calls, and only the copy's own
// stream waits for them.
#define LEADING_BYTES (128 * KIB)
// A larger copy is cut up, so that the GPU copies one stretch while another crosses the link.
#define STRETCH_BYTES (16 * MIB)
// With more, one copy could fill the driver's queue, which would block the channel.
#define MOST_STRETCHES 16
#define EARLY_BYTES_LIMIT (256 * MIB) // the gateway keeps a snapshot of them

// The state lock guards these.
static _Atomic uint64_t early_bytes; // ever sent
static uintptr_t early_stream;       // the identity of the only one that has any, or zero

static uint64_t early_bytes_outstanding(void)
{
    return early_bytes - connection.remote->early_bytes_retired;
}

void uploads_recheck(const CUstream *stream)
{
    if (!connection.remote || !early_bytes_outstanding())
        return;
    state_lock();
    bool is_behind_them = stream && stream_identity(*stream) == early_stream;
    state_unlock();
    if (!is_behind_them)
        remote_tell((struct memory_command){.kind = COMMAND_RECHECK});
}

// The source must be read in the copy's turn, unless that has come. It may be read early as well if
// the gateway will see whatever lets the turn come: not a host function, nor another process.
static enum command_kind choose_upload(CUstream handle, size_t size)
{
    state_lock();
    const struct stream *stream = stream_find(handle);
    bool is_due = stream && stream_starts_at_once(stream);
    state_unlock();
    if (is_due)
        return COMMAND_UPLOAD;
    return work_may_await_host_function() || shares_with_other_processes || remote_is_strict() ||
                   early_bytes_outstanding() + size > EARLY_BYTES_LIMIT
               ? COMMAND_LATE_UPLOAD
               : COMMAND_EARLY_UPLOAD;
}

static CUresult announce_early_upload(struct span bytes, CUstream stream)
{
    struct fence turn = fence_take();
    if (!turn.word)
        return CUDA_ERROR_OUT_OF_MEMORY;
    state_lock();
    uintptr_t identity = stream_identity(stream);
    early_stream = !early_bytes_outstanding() || early_stream == identity ? identity : 0;
    early_bytes += bytes.size;
    state_unlock();
    CUresult result = fence_follow(turn, stream, COMMAND_EARLY_UPLOAD, bytes);
    early_bytes -= result ? bytes.size : 0;
    return result;
}

static CUresult prepare_upload(struct span bytes, CUstream stream, enum command_kind upload)
{
    bool is_late = upload == COMMAND_LATE_UPLOAD;
    CUresult result =
        upload == COMMAND_EARLY_UPLOAD ? announce_early_upload(bytes, stream) : CUDA_SUCCESS;
    if (result)
        return result;
    struct fence fence = is_late || bytes.size > LEADING_BYTES ? fence_take() : (struct fence){0};
    CUdeviceptr word = (uintptr_t)fence.word;
    if (is_late)
        result = word ? fence_follow(fence, stream, upload, bytes) : CUDA_ERROR_OUT_OF_MEMORY;
    else
        remote_tell((struct memory_command){COMMAND_UPLOAD, fence.value, word, bytes});
    return result || !word
               ? result
               : rpc_cuStreamWaitValue32_v2(stream, word, fence.value, CU_STREAM_WAIT_VALUE_GEQ);
}

// `upload` is zero if the source is not host memory.
static CUresult copy_stretch(struct linear_copy copy, CUstream stream, enum command_kind upload,
                             bool to_host)
{
    struct span target = {copy.to, copy.size};
    struct fence fence = to_host ? fence_take() : (struct fence){0};
    if (to_host && !fence.word) // coherent memory needs none
        remote_expose(target, false);
    CUresult result =
        upload ? prepare_upload((struct span){copy.from, copy.size}, stream, upload) : CUDA_SUCCESS;
    // The fence has to be in the stream before the wait, or it would cost a second round trip.
    bool waits_afterwards = fence.word && !copy.async;
    copy.async |= waits_afterwards;
    if (!result)
        result = rpc_cvCopy(copy, stream, NULL, NULL);
    if (!result && fence.word)
        result = fence_follow(fence, stream, COMMAND_DOWNLOAD, target);
    return !result && waits_afterwards ? stream_await(stream, NEWS_OF_WAIT) : result;
}

CUresult copy_remote(struct linear_copy copy, CUstream stream, enum host_source source,
                     bool to_host)
{
    enum command_kind upload = source == PROGRAMS_SOURCE   ? choose_upload(stream, copy.size)
                               : source == FINISHED_SOURCE ? COMMAND_UPLOAD
                                                           : 0;
    if (source == PROGRAMS_SOURCE)
        mirrors_push();
    struct linear_copy stretch = copy;
    stretch.async = true;
    size_t step = max_u64(round_up(copy.size / MOST_STRETCHES, MIB), STRETCH_BYTES);
    // Each late stretch would cost a round trip, and a refused copy must move nothing.
    bool may_cut =
        upload != COMMAND_LATE_UPLOAD && copy.size > step && can_defer_copy(&stretch, NULL, NULL);
    for (; may_cut && copy.size > step; copy.to += step, copy.from += step, copy.size -= step) {
        stretch.to = copy.to;
        stretch.from = copy.from;
        stretch.size = step;
        CUresult result = copy_stretch(stretch, stream, upload, to_host);
        if (result)
            return result;
    }
    return copy_stretch(copy, stream, upload, to_host);
}
