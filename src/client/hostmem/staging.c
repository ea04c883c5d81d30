#include "client/hostmem/staging.h"

#include <stdlib.h>
#include <unistd.h>

#include "client/hostmem/fences.h"
#include "client/hostmem/pinned.h"
#include "client/hostmem/remote_copies.h"
#include "client/rpc/events.h"
#include "client/rpc/stats.h"
#include "client/rpc/waits.h"
#include "client/state/streams.h"
#include "os/copy_pool.h"

#define SLOTS 4
#define SLOT_BYTES (connection.remote ? 16 * MIB : 4 * MIB) // more, to cover a round trip
#define STAGING_LIMIT 16
#define SMALLEST_PIECE (128 * KIB)
#define POLL_PAUSE_US 100

// One transfer at a time uses it; a context has as many as it has had transfers at once.
struct staging {
    struct staging *next;
    char *memory;
    CUevent released[SLOTS]; // recorded after the GPU's copy of each slot
    size_t turn;
    uint64_t user; // the stream of its last transfer
};

void staging_drop_all(struct context *context)
{
    context->staging_count = 0;
    while (context->idle_staging) {
        struct staging *staging = context->idle_staging;
        context->idle_staging = staging->next;
        free(staging);
    }
}

// The one that this stream used last, or else any that no other stream still reads.
static struct staging *take_idle(struct context *context, uint64_t user)
{
    struct staging *passed_over = NULL;
    struct staging *staging;
    state_lock();
    for (;;) {
        struct staging **link = &context->idle_staging;
        while (*link && (*link)->user != user)
            link = &(*link)->next;
        if (!*link)
            link = &context->idle_staging;
        if (!(staging = *link))
            break;
        *link = staging->next;
        state_unlock();
        bool ready = staging->user == user ||
                     event_await(staging->released[(staging->turn - 1) % SLOTS], NEWS_OF_QUERY) !=
                         CUDA_ERROR_NOT_READY;
        state_lock();
        if (ready)
            break;
        staging->next = passed_over;
        passed_over = staging;
    }
    while (passed_over) {
        struct staging *next = passed_over->next;
        passed_over->next = context->idle_staging;
        context->idle_staging = passed_over;
        passed_over = next;
    }
    state_unlock();
    return staging;
}

static CUresult make_staging(struct staging **made)
{
    struct staging *staging = calloc(1, sizeof *staging);
    CUresult result = staging ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
    for (int i = 0; !result && i < SLOTS; i++)
        result = event_create(&staging->released[i], CU_EVENT_DISABLE_TIMING);
    if (!result)
        result = pinned_allocate_internal((void **)&staging->memory, SLOTS * SLOT_BYTES);
    if (!result) {
        *made = staging;
        return CUDA_SUCCESS;
    }
    for (int i = 0; staging && i < SLOTS && staging->released[i]; i++)
        event_destroy(staging->released[i]);
    free(staging);
    return result;
}

static CUresult borrow(struct staging **borrowed, CUstream stream)
{
    struct context *context = this_thread.context;
    uint64_t user = stream_identity(stream);
    struct staging *staging = take_idle(context, user);
    if (!staging) {
        CUresult result = ++context->staging_count > STAGING_LIMIT ? CUDA_ERROR_OUT_OF_MEMORY
                                                                   : make_staging(&staging);
        if (result) {
            context->staging_count--;
            return result;
        }
    }
    staging->user = user;
    *borrowed = staging;
    return CUDA_SUCCESS;
}

static CUresult give_back(struct staging *staging, size_t bytes, CUresult result)
{
    state_lock();
    staging->next = this_thread.context->idle_staging;
    this_thread.context->idle_staging = staging;
    state_unlock();
    stats_count_staged(bytes);
    return result;
}

static size_t piece_size(size_t total)
{
    return min_u64(max_u64(round_up(total / SLOTS, SMALLEST_PIECE), SMALLEST_PIECE), SLOT_BYTES);
}

static char *memory_of(const struct staging *staging, size_t turn)
{
    return staging->memory + turn % SLOTS * SLOT_BYTES;
}

static CUresult await_slot(const struct staging *staging, size_t turn)
{
    return event_await_own(staging->released[turn % SLOTS]);
}

// For a piece that has `bytes_after` behind it. A remote worker's reply would come only after the
// downloads of later slots, and both ends would poll for it. A query is answered from a fence.
static CUresult await_slot_midway(const struct staging *staging, size_t turn, size_t bytes_after)
{
    if (!connection.remote || bytes_after < SLOT_BYTES)
        return await_slot(staging, turn);
    CUresult result;
    while ((result = event_await(staging->released[turn % SLOTS], NEWS_OF_QUERY)) ==
           CUDA_ERROR_NOT_READY)
        usleep(POLL_PAUSE_US);
    return result;
}

static CUresult queue_piece(struct staging *staging, struct linear_copy piece, CUstream stream,
                            bool uploads)
{
    piece.async = true;
    CUresult result =
        connection.remote
            ? copy_remote(piece, stream, uploads ? FINISHED_SOURCE : NO_HOST_SOURCE, !uploads)
            : rpc_cvCopy(piece, stream, NULL, NULL);
    return result ? result : event_record(staging->released[staging->turn++ % SLOTS], stream);
}

CUresult stage_upload(struct linear_copy copy, CUstream stream)
{
    struct staging *staging;
    CUresult result = borrow(&staging, stream);
    if (result)
        return result;
    size_t step = piece_size(copy.size);
    for (size_t at = 0; !result && at < copy.size; at += step) {
        char *slot = memory_of(staging, staging->turn);
        struct linear_copy piece = copy;
        piece.to += at;
        piece.from = (uintptr_t)slot;
        piece.size = min_u64(step, copy.size - at);
        if (!(result = await_slot_midway(staging, staging->turn, copy.size - at - piece.size))) {
            pool_copy_uncached(slot, (char *)copy.from + at, piece.size);
            result = queue_piece(staging, piece, stream, true);
        }
    }
    if (!result && !copy.async)
        result = await_slot(staging, staging->turn - 1);
    return give_back(staging, copy.size, result);
}

CUresult stage_download(struct linear_copy copy, CUstream stream)
{
    struct staging *staging;
    CUresult result = borrow(&staging, stream);
    if (result)
        return result;
    size_t step = piece_size(copy.size);
    // The upload before may belong to a destroyed stream that had the same handle.
    result = await_slot(staging, staging->turn - 1);
    size_t queued = 0;
    for (size_t at = 0, turn = staging->turn; !result && at < copy.size; at += step, turn++) {
        for (; !result && queued < min_u64(copy.size, at + SLOTS * step); queued += step) {
            struct linear_copy piece = copy;
            piece.to = (uintptr_t)memory_of(staging, staging->turn);
            piece.from += queued;
            piece.size = min_u64(step, copy.size - queued);
            result = queue_piece(staging, piece, stream, false);
        }
        if (!result && !(result = await_slot_midway(staging, turn, sub_sat(copy.size, at + step))))
            pool_copy((char *)copy.to + at, memory_of(staging, turn),
                      min_u64(step, copy.size - at));
    }
    pool_rest();
    return give_back(staging, copy.size, result);
}
