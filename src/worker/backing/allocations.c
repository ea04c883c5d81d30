#include "worker/backing/allocations.h"

#include <stdlib.h>

_Atomic size_t retired_count;

static struct allocation *retired; // the latest first
static uint32_t devices_in_use;

// Copies between GPUs need this access too, so it does not wait for cuCtxEnablePeerAccess.
static uint32_t users_of(CUdevice owner)
{
    uint32_t users = 1U << owner;
    for (CUdevice device = 0; device < SWAP_GPU_LIMIT; device++) {
        int can = 0;
        if (device != owner && devices_in_use >> device & 1)
            native_driver->cuDeviceCanAccessPeer(&can, device, owner);
        users |= (uint32_t)(can != 0) << device;
    }
    return users;
}

CUresult allocation_adopt(struct allocation **made, struct block *block, CUdevice device,
                          uint64_t size)
{
    struct allocation *allocation = calloc(1, sizeof *allocation);
    CUdeviceptr start = 0;
    CUresult result = allocation ? native_driver->cuMemAddressReserve(&start, block->size, 0, 0, 0)
                                 : CUDA_ERROR_OUT_OF_MEMORY;
    if (!result) {
        uint32_t users = users_of(device);
        allocation->view = (struct view){.span = {start, block->size},
                                         .readers = users,
                                         .writers = users,
                                         .is_allocation = true};
        allocation->size = size;
        if ((result = view_map(&allocation->view, block)))
            native_driver->cuMemAddressFree(start, block->size);
    }
    block_release(block);
    if (result)
        free(allocation);
    else
        *made = allocation;
    return result;
}

CUresult allocation_create(struct allocation **made, CUdevice device, uint64_t size)
{
    const struct backing_gpu *gpu = backing_gpu(device);
    struct block *block;
    CUresult result =
        block_create(&block, &gpu->properties, round_up(min_u64(size, TIB << 10), FRAME_BYTES),
                     gpu->piece_bytes);
    return result ? result : allocation_adopt(made, block, device, size);
}

void allocation_destroy(struct allocation *allocation)
{
    struct span span = allocation->view.span;
    if (allocation->pool) {
        allocation->pool->reserved -= span.size;
        allocation->pool->used -= allocation->is_retired ? 0 : allocation->size;
    }
    view_unmap(&allocation->view);
    native_driver->cuMemAddressFree(span.start, span.size);
    free(allocation);
}

struct allocation *allocation_at(uint64_t address)
{
    struct allocation *found = (struct allocation *)view_at(address);
    return found && found->view.is_allocation && !found->is_retired ? found : NULL;
}

void allocation_retire(struct allocation *allocation)
{
    if (allocation->pool)
        allocation->pool->used -= allocation->size;
    allocation->is_retired = true;
    allocation->next_retired = retired;
    retired = allocation;
    retired_count++;
}

static struct allocation *unlist(struct allocation **link)
{
    struct allocation *allocation = *link;
    *link = allocation->next_retired;
    retired_count--;
    if (allocation->unused_after)
        native_driver->cuEventDestroy_v2(allocation->unused_after);
    allocation->unused_after = NULL;
    return allocation;
}

static bool is_unused(const struct allocation *allocation)
{
    return !allocation->awaits_idle &&
           (!allocation->unused_after || !native_driver->cuEventQuery(allocation->unused_after));
}

struct allocation *allocation_revive(struct pool *pool, uint64_t size, unsigned long long stream_id)
{
    struct allocation **best = NULL;
    uint64_t least = round_up(size, FRAME_BYTES);
    uint64_t most = least + least / 4;
    for (struct allocation **link = &retired, *at; most >= least && (at = *link);
         link = &at->next_retired) {
        if (at->pool == pool && at->view.span.size >= least && at->view.span.size <= most &&
            ((at->stream_id == stream_id && !at->awaits_idle) || is_unused(at))) {
            best = link;
            most = at->view.span.size - 1;
        }
    }
    struct allocation *allocation = best ? unlist(best) : NULL;
    if (allocation) {
        allocation->is_retired = allocation->is_synchronous = false;
        allocation->size = size;
    }
    return allocation;
}

void retired_release(const struct pool *pool, uint64_t kept)
{
    for (struct allocation **link = &retired, *at; (at = *link);) {
        bool is_surplus = pool ? at->pool == pool && pool->reserved > kept
                               : !at->pool || at->pool->reserved > at->pool->release_threshold;
        if (is_surplus && is_unused(at))
            allocation_destroy(unlist(link));
        else
            link = &at->next_retired;
    }
}

bool retired_release_all(bool is_idle)
{
    bool any = false;
    struct quiet quiet = quiet_begin();
    blocks_lock();
    for (struct allocation **link = &retired, *at; (at = *link);) {
        if (is_idle ||
            (!at->awaits_idle &&
             (!at->unused_after || !native_driver->cuEventSynchronize(at->unused_after)))) {
            allocation_destroy(unlist(link));
            any = true;
        } else {
            link = &at->next_retired;
        }
    }
    blocks_unlock();
    quiet_end(quiet);
    return any;
}

void allocations_add_device(CUdevice device)
{
    if (!backing_gpu(device))
        return;
    struct quiet quiet = quiet_begin();
    blocks_lock();
    bool is_new = !(devices_in_use >> device & 1);
    devices_in_use |= 1U << device;
    for (struct block *block = is_new ? blocks : NULL; block; block = block->next) {
        struct view *view = block->views;
        if (view && view->is_allocation && block_device(block) != device) {
            view->writers = view->readers |= users_of(block_device(block));
            view_grant(view);
        }
    }
    blocks_unlock();
    quiet_end(quiet);
}

void allocations_forget_context(CUcontext context)
{
    struct quiet quiet = quiet_begin();
    blocks_lock();
    for (struct allocation **link = &retired, *at; (at = *link);) {
        if (at->event_context == context)
            at->unused_after = NULL;
        if (at->context == context)
            allocation_destroy(unlist(link));
        else
            link = &at->next_retired;
    }
    for (struct block *next, *block = blocks; block; block = next) {
        struct allocation *allocation = (struct allocation *)block->views;
        next = block->next;
        if (allocation && allocation->view.is_allocation && allocation->context == context)
            allocation_destroy(allocation);
    }
    blocks_unlock();
    quiet_end(quiet);
}
