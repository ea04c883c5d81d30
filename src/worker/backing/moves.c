#include "worker/backing/moves.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "worker/backing/allocations.h"
#include "worker/backing/bounce.h"
#include "worker/backing/digests.h"
#include "worker/backing/waits.h"

// Memory moves in rounds of so many pieces of full size, each of which ends with a wait for its
// copies. Another client may be waiting for what leaves, so those rounds are short.
#define ROUND_IN_PIECES 16
#define ROUND_OUT_PIECES 8
#define FIRST_ROUND_OUT_PIECES 2
#define ROOM_POLL_US 300

// A context of its own would take half a GiB, so the worker borrows one of the client's.
struct mover {
    CUcontext context;
    CUstream stream;
    CUdevice device;
    bool has_retained; // the client has none there, so this is the primary one for a moment
    struct quiet quiet;
    struct bounce *bounces; // before a checkpoint: the copies into frames that are not pinned
    size_t bounce_count;
};

struct move {
    struct block *block;
    struct piece *piece;
    struct span place;
    bool is_temporary; // the place is, since the program has none that the GPU may write
    const struct digest *digests;
    bool is_clean;
};

static struct mover movers[SWAP_GPU_LIMIT];

void moves_forget_context(CUcontext context)
{
    blocks_lock();
    for (struct mover *mover = movers; mover < movers + SWAP_GPU_LIMIT; mover++)
        if (mover->context == context)
            *mover = (struct mover){0};
    digests_forget_context(context);
    blocks_unlock();
    store_forget_context(context);
}

static CUresult pick_context(CUcontext context, CUdevice device, void *chosen)
{
    (void)device;
    *(CUcontext *)chosen = context;
    return CUDA_SUCCESS;
}

// Needs the contexts held.
static CUcontext context_on(CUdevice device)
{
    CUcontext context = movers[device].context ?: primary_context_if_active(device);
    if (!context)
        contexts_visit(1U << device, pick_context, &context);
    return context;
}

static void leave(struct mover *mover)
{
    native_driver->cuCtxSetCurrent(NULL);
    quiet_end(mover->quiet);
    blocks_unlock();
    if (mover->has_retained) {
        native_driver->cuDevicePrimaryCtxRelease_v2(mover->device);
        moves_forget_context(mover->context);
    }
    contexts_release();
}

// Takes the locks, and makes a context current. Null if there can be none.
static struct mover *enter(CUdevice device)
{
    struct mover *mover = &movers[device];
    contexts_hold();
    blocks_lock();
    mover->quiet = quiet_begin();
    mover->device = device;
    if (!(mover->context = context_on(device)))
        mover->has_retained = !native_driver->cuDevicePrimaryCtxRetain(&mover->context, device);
    if (!mover->context || native_driver->cuCtxSetCurrent(mover->context)) {
        leave(mover);
        return NULL;
    }
    if (!mover->stream) // the legacy stream will do if this fails
        native_driver->cuStreamCreate(&mover->stream, CU_STREAM_NON_BLOCKING);
    return mover;
}

bool moves_read_free(CUdevice device, uint64_t *available)
{
    size_t total;
    struct quiet quiet = quiet_begin();
    contexts_hold();
    CUcontext context = context_on(device);
    bool is_known = context && !native_driver->cuCtxSetCurrent(context) &&
                    !native_driver->cuMemGetInfo_v2(available, &total);
    native_driver->cuCtxSetCurrent(NULL);
    contexts_release();
    quiet_end(quiet);
    return is_known;
}

static void release_place(struct move *move)
{
    if (move->is_temporary) {
        native_driver->cuMemUnmap(move->place.start, move->place.size);
        native_driver->cuMemAddressFree(move->place.start, move->place.size);
    }
    move->is_temporary = false;
}

static CUresult find_place(struct move *move)
{
    const struct driver *cuda = native_driver;
    struct span part = move->piece->span;
    CUmemAccessDesc access = {move->block->properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    for (const struct view *view = move->block->views; view; view = view->next) {
        if (view->writers >> access.location.id & 1 &&
            span_covers((struct span){view->offset, view->span.size}, part)) {
            move->place = (struct span){view->span.start + part.start - view->offset, part.size};
            return CUDA_SUCCESS;
        }
    }
    CUdeviceptr start;
    CUresult result = cuda->cuMemAddressReserve(&start, part.size, 0, 0, 0);
    if (result)
        return result;
    move->place = (struct span){start, part.size};
    move->is_temporary = true;
    if ((result = cuda->cuMemMap(start, part.size, 0, move->piece->memory, 0)) ||
        (result = cuda->cuMemSetAccess(start, part.size, &access, 1)))
        release_place(move);
    return result;
}

static size_t count_pieces(void)
{
    size_t count = 0;
    for (const struct block *block = blocks; block; block = block->next)
        count += block->piece_count;
    return count;
}

static size_t count_frames(void)
{
    size_t count = 0;
    for (const struct block *block = blocks; block; block = block->next)
        count += block->size / FRAME_BYTES;
    return count;
}

// Those that have a copy need no more of the host, and may need no copying either.
static unsigned cost_of(const struct piece *piece)
{
    return piece->copy ? piece->was_dirty : 2;
}

static size_t choose_to_leave(struct move *moves, CUdevice device, uint64_t bytes)
{
    size_t count = 0;
    for (unsigned cost = 0; cost <= 2; cost++) {
        for (struct block *block = blocks; block && bytes; block = block->next) {
            bool may_move = block_device(block) == device && block->sharing == BLOCK_PRIVATE;
            for (size_t i = 0; may_move && i < block->piece_count && bytes; i++) {
                moves[count] = (struct move){.block = block, .piece = &block->pieces[i]};
                if (block->pieces[i].memory && cost_of(&block->pieces[i]) == cost &&
                    !find_place(&moves[count]))
                    bytes = sub_sat(bytes, moves[count++].place.size);
            }
        }
    }
    return count;
}

static bool has_changed(const struct move *move, size_t index)
{
    const struct frame *frame = &move->piece->copy[index];
    return !move->digests || !frame->has_digest ||
           memcmp(&frame->digest, &move->digests[index], sizeof frame->digest) != 0;
}

// Without swap, no copy outlives the return.
static struct digest *find_changes(const struct mover *mover, struct move *moves, size_t count)
{
    struct span *spans = swap_is_on() && count ? calloc(count, sizeof *spans) : NULL;
    for (size_t i = 0; spans && i < count; i++)
        spans[i] = moves[i].place;
    struct digest *digests = spans ? digests_make(mover->device, spans, count) : NULL;
    free(spans);
    for (size_t i = 0, frames = 0; digests && i < count; frames += piece_frames(moves[i++].piece)) {
        struct move *move = &moves[i];
        move->digests = digests + frames;
        move->is_clean = move->piece->copy;
        for (size_t frame = 0; move->is_clean && frame < piece_frames(move->piece); frame++)
            move->is_clean = !has_changed(move, frame);
    }
    return digests;
}

static CUresult copy_out(struct mover *mover, const struct move *move)
{
    struct piece *piece = move->piece;
    size_t count = piece_frames(piece);
    piece->was_dirty = piece->copy;
    if (!piece->copy && !(piece->copy = store_take(count)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = CUDA_SUCCESS;
    for (size_t at = 0, run; !result && at < count; at += run) {
        struct bounce copy = {piece->copy[at].bytes, move->place.start + at * FRAME_BYTES};
        run = 1;
        if (!has_changed(move, at))
            continue;
        if (mover->bounces && !store_is_pinned(&piece->copy[at])) {
            mover->bounces[mover->bounce_count++] = copy;
        } else {
            while (at + run < count && has_changed(move, at + run))
                run++;
            run = store_run(piece->copy + at, run, mover->context);
            result = native_driver->cuMemcpyDtoHAsync_v2(copy.to, copy.from, run * FRAME_BYTES,
                                                         mover->stream);
        }
        own_account->swap.bytes_out += run * FRAME_BYTES;
    }
    for (size_t i = 0; i < count; i++) // until the bytes have arrived
        piece->copy[i].has_digest = false;
    return result;
}

static void finish_leaving(struct move *move)
{
    for (size_t i = 0; move->digests && move->piece->copy && i < piece_frames(move->piece); i++) {
        move->piece->copy[i].digest = move->digests[i];
        move->piece->copy[i].has_digest = true;
    }
    release_place(move);
    piece_evict(move->block, move->piece);
}

static CUresult copy_all_out(struct mover *mover, struct move *moves, size_t count)
{
    CUresult result = CUDA_SUCCESS;
    for (size_t sent = 0, done = 0; !result && done < count;) {
        uint64_t pieces = done ? ROUND_OUT_PIECES : FIRST_ROUND_OUT_PIECES;
        uint64_t left =
            mover->bounces ? UINT64_MAX : pieces * backing_gpu(mover->device)->piece_bytes;
        for (; !result && sent < count && left; left = sub_sat(left, moves[sent++].place.size))
            result = copy_out(mover, &moves[sent]);
        result = result ?: bounce_out(mover->context, mover->bounces, mover->bounce_count);
        result = native_driver->cuStreamSynchronize(mover->stream) ?: result;
        while (!result && done < sent)
            finish_leaving(&moves[done++]);
    }
    return result;
}

static CUresult move_out(struct mover *mover, struct move *moves, uint64_t bytes)
{
    size_t count = choose_to_leave(moves, mover->device, bytes);
    size_t new_frames = 0;
    for (size_t i = 0; i < count; i++)
        new_frames += moves[i].piece->copy ? 0 : piece_frames(moves[i].piece);
    store_begin_growth(new_frames, backing_gpu(mover->device)->piece_bytes,
                       mover->bounces ? NULL : mover->context);
    struct digest *digests = find_changes(mover, moves, count);
    size_t dirty = 0;
    for (size_t i = 0; i < count; i++) {
        if (moves[i].is_clean) {
            moves[i].piece->was_dirty = false;
            finish_leaving(&moves[i]);
        } else {
            moves[dirty++] = moves[i];
        }
    }
    CUresult result = copy_all_out(mover, moves, dirty);
    store_end_growth();
    for (size_t i = 0; i < dirty; i++)
        release_place(&moves[i]);
    free(digests);
    return result;
}

CUresult moves_out(CUdevice device, uint64_t bytes, bool is_for_checkpoint)
{
    const struct swap_gpu *figures = &own_account->swap.gpus[device];
    uint64_t before = figures->movable;
    if (!before || !bytes)
        return CUDA_SUCCESS;
    retired_release_all(true);
    bytes = sub_sat(bytes, sub_sat(before, figures->movable));
    struct mover *mover = enter(device);
    if (!mover)
        return CUDA_ERROR_INVALID_CONTEXT;
    struct move *moves = calloc(count_pieces() + 1, sizeof *moves);
    mover->bounce_count = 0;
    mover->bounces = is_for_checkpoint ? calloc(count_frames() + 1, sizeof *mover->bounces) : NULL;
    CUresult result = moves ? move_out(mover, moves, bytes) : CUDA_ERROR_OUT_OF_MEMORY;
    free(mover->bounces);
    free(moves);
    leave(mover);
    return result;
}

static void expect_success(CUresult result)
{
    if (!result)
        return;
    log_error("a worker is ending: the driver gave error %d while its memory came back", result);
    _exit(EXIT_FAILURE);
}

static bool attach(struct move *move)
{
    struct piece *piece = move->piece;
    if (piece_attach(move->block, piece))
        return false;
    piece_note_arrival(move->block, piece);
    if (find_place(move)) {
        piece_evict(move->block, piece);
        return false;
    }
    return true;
}

static void copy_in(const struct mover *mover, const struct move *move)
{
    const struct piece *piece = move->piece;
    for (size_t at = 0, run; at < piece_frames(piece); at += run) {
        run = store_run(piece->copy + at, piece_frames(piece) - at, mover->context);
        expect_success(native_driver->cuMemcpyHtoDAsync_v2(move->place.start + at * FRAME_BYTES,
                                                           piece->copy[at].bytes, run * FRAME_BYTES,
                                                           mover->stream));
    }
}

// It asks first, since the driver takes long to refuse. While earlier pieces are still being
// copied, it waits for the room that another client is making.
static bool await_room(const struct mover *mover, uint64_t *available, uint64_t size)
{
    size_t total;
    while (*available < size && !native_driver->cuMemGetInfo_v2(available, &total) &&
           *available < size && native_driver->cuStreamQuery(mover->stream) == CUDA_ERROR_NOT_READY)
        usleep(ROOM_POLL_US);
    if (*available < size)
        return false;
    *available -= size;
    return true;
}

uint64_t moves_in(CUdevice device)
{
    struct mover *mover = own_account->swap.gpus[device].swapped ? enter(device) : NULL;
    if (!mover)
        return 0;
    struct move *moves = calloc(count_pieces() + 1, sizeof *moves);
    size_t count = 0;
    uint64_t moved = 0;
    uint64_t available = 0;
    bool goes_on = moves;
    for (struct block *block = blocks; block && goes_on; block = block->next) {
        bool is_here = block_device(block) == device && block->sharing == BLOCK_PRIVATE;
        for (size_t i = 0; is_here && goes_on && i < block->piece_count; i++) {
            if (block->pieces[i].memory)
                continue;
            moves[count] = (struct move){.block = block, .piece = &block->pieces[i]};
            goes_on = moved < ROUND_IN_PIECES * backing_gpu(device)->piece_bytes &&
                      await_room(mover, &available, block->pieces[i].span.size) &&
                      attach(&moves[count]);
            if (goes_on) {
                copy_in(mover, &moves[count]);
                moved += moves[count++].place.size;
            }
        }
    }
    if (count)
        expect_success(native_driver->cuStreamSynchronize(mover->stream));
    while (count)
        release_place(&moves[--count]);
    free(moves);
    own_account->swap.bytes_in += moved;
    leave(mover);
    return moved;
}

void moves_trim(uint64_t allowed, bool may_call_driver)
{
    if (own_account->swap.host_used <= max_u64(allowed, own_account->swap.host_needed))
        return;
    blocks_lock();
    store_choose_surplus(allowed);
    for (struct block *block = blocks; block; block = block->next)
        for (struct piece *piece = block->pieces; piece < block->pieces + block->piece_count;
             piece++)
            if (piece->copy && store_is_surplus(piece->copy, piece_frames(piece)))
                piece_drop_copy(piece);
    blocks_unlock();
    while (store_free_one_surplus(false))
        ;
    if (!may_call_driver)
        return;
    // Unpinning waits for the context, which might spoil a capture.
    struct quiet quiet = quiet_begin();
    for (bool goes_on = true; goes_on; contexts_release()) {
        contexts_hold();
        if ((goes_on = captures_exclude())) {
            goes_on = store_free_one_surplus(true);
            captures_admit();
        }
    }
    quiet_end(quiet);
}
