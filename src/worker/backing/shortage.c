#include "worker/backing/shortage.h"

#include <unistd.h>

#include "worker/backing/allocations.h"
#include "worker/backing/digests.h"
#include "worker/backing/waits.h"

#define GUESS_LIMIT 4             // each asks for four times as much, up to half of the GPU
#define LARGEST_CONTEXT_BYTES GIB // one takes a little over half of that on an H100
#define CONTEXTS_PER_GPU 24       // and less than this part of a small GPU
#define LONGEST_RESTORE_NS (3 * NS_PER_S)
#define STALE_EARMARK_NS (60 * NS_PER_S) // for which they are ignored after one has outlasted that
#define RESTORE_POLL_US 1000

static bool release_own_surplus(void)
{
    return retired_count && retired_release_all(false);
}

// It leaves half of what is free to others that are allocating at the same moment.
static bool may_take_earmarked(CUdevice device, uint64_t bytes)
{
    uint64_t earmarked = own_account->swap.gpus[device].earmarked;
    uint64_t available;
    return earmarked &&
           (!read_free(device, &available) || sub_sat(available / 2, bytes) < earmarked);
}

bool find_room(CUdevice device, unsigned attempt)
{
    if (release_own_surplus())
        return true;
    const struct backing_gpu *gpu = can_claim() ? backing_gpu(device) : NULL;
    uint64_t guess = gpu && attempt < GUESS_LIMIT ? gpu->figures->size / 128 << 2 * attempt : 0;
    guess = guess ? min_u64(guess, reclaimable_on(device)) : 0;
    return guess && room_source->await(device, guess, true);
}

// It claims even with room to spare, since a neighbour can fill a GPU faster than a context is
// made.
void find_room_for_context(CUdevice device)
{
    const struct backing_gpu *gpu = backing_gpu(device);
    if (!gpu)
        return;
    uint64_t bytes = min_u64(gpu->figures->size / CONTEXTS_PER_GPU, LARGEST_CONTEXT_BYTES);
    await_restores(bytes);
    if (!can_claim() || room_source->await(device, bytes, false))
        return;
    uint64_t rest = min_u64(bytes, reclaimable_on(device)); // less may still do
    if (rest)
        room_source->await(device, rest, true);
}

void await_restores(uint64_t bytes)
{
    static _Atomic int64_t ignored_until;
    for (CUdevice device = 0; !swap_is_on() && device < backing_gpu_count; device++) {
        for (int64_t began = 0; may_take_earmarked(device, bytes); usleep(RESTORE_POLL_US)) {
            int64_t now = clock_ns();
            began = began ?: now;
            if (now - began > LONGEST_RESTORE_NS)
                ignored_until = now + STALE_EARMARK_NS;
            if (now < ignored_until)
                return;
        }
    }
}

// The driver needs a little besides, so each new try asks for more.
CUresult with_room(CUdevice device, uint64_t size, CUresult (*make)(void *job), void *job)
{
    const struct backing_gpu *gpu = backing_gpu(device);
    bool swaps = can_claim() && size <= gpu->figures->size;
    if (swaps && may_take_earmarked(device, size))
        room_source->await(device, size, false);
    for (uint64_t margin = 0;;) {
        struct quiet quiet = quiet_begin();
        blocks_lock();
        if (swaps)
            digests_prepare(device);
        CUresult result = make(job);
        blocks_unlock();
        quiet_end(quiet);
        if (result != CUDA_ERROR_OUT_OF_MEMORY)
            return result;
        if (release_own_surplus())
            continue;
        if (!swaps || margin > 64 * gpu->piece_bytes ||
            !room_source->await(device, round_up(size, FRAME_BYTES) + margin, false))
            return result;
        margin = margin ? 2 * margin : FRAME_BYTES;
    }
}
