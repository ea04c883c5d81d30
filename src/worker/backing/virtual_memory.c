// The program's own cuMemCreate. Its handle is a block, since the driver's changes with each move.
#include <stdlib.h>

#include "base/handle_map.h"
#include "worker/backing/allocations.h"
#include "worker/backing/backing.h"
#include "worker/backing/shortage.h"

typedef CUmemGenericAllocationHandle memory_handle;

static struct handle_map handles; // those that have references

struct job {
    const CUmemAllocationProp *properties;
    uint64_t size;
    struct block *block;
};

// What may be exported must stay one piece.
static CUresult make(void *argument)
{
    struct job *job = argument;
    uint64_t piece_bytes = job->properties->requestedHandleTypes
                               ? job->size
                               : backing_gpu(job->properties->location.id)->piece_bytes;
    CUresult result = block_create(&job->block, job->properties, job->size, piece_bytes);
    if (!result && !handle_map_put(&handles, (uintptr_t)job->block, job->block)) {
        block_release(job->block);
        result = CUDA_ERROR_OUT_OF_MEMORY;
    }
    return result;
}

CUresult backed_cuMemCreate(memory_handle *handle, size_t size, const CUmemAllocationProp *wanted,
                            unsigned long long flags)
{
    CUresult result = CUDA_ERROR_NOT_SUPPORTED;
    struct job job = {wanted, size, NULL};
    if (handle && size && size % FRAME_BYTES == 0 && wanted && !flags &&
        wanted->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
        !(wanted->allocFlags.usage & CU_MEM_CREATE_USAGE_TILE_POOL) &&
        backs_memory_on(wanted->location.id))
        result = with_room(wanted->location.id, size, make, &job);
    if (!result)
        *handle = (uintptr_t)job.block;
    else if (result != CUDA_ERROR_OUT_OF_MEMORY)
        RETRY(result, native_driver->cuMemCreate(handle, size, wanted, flags), CURRENT_DEVICE);
    return result;
}

// Takes the lock only if the handle is a block's.
static struct block *lock_block(memory_handle handle)
{
    blocks_lock();
    struct block *block = handle ? handle_map_get(&handles, handle) : NULL;
    if (!block)
        blocks_unlock();
    return block;
}

static CUresult unlock_with(CUresult result)
{
    blocks_unlock();
    return result;
}

CUresult backed_cuMemRelease(memory_handle handle)
{
    struct block *block = lock_block(handle);
    if (!block)
        return native_driver->cuMemRelease(handle);
    if (block->references == 1)
        handle_map_take(&handles, handle);
    block_release(block);
    return unlock_with(CUDA_SUCCESS);
}

CUresult backed_cuMemRetainAllocationHandle(memory_handle *handle, void *address)
{
    blocks_lock();
    const struct view *view = view_at((uintptr_t)address);
    if (!view)
        return unlock_with(native_driver->cuMemRetainAllocationHandle(handle, address));
    if (!handle || view->is_allocation)
        return unlock_with(CUDA_ERROR_INVALID_VALUE);
    if (!handle_map_put(&handles, (uintptr_t)view->block, view->block))
        return unlock_with(CUDA_ERROR_OUT_OF_MEMORY);
    view->block->references++;
    *handle = (uintptr_t)view->block;
    return unlock_with(CUDA_SUCCESS);
}

CUresult backed_cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties,
                                                       memory_handle handle)
{
    const struct block *block = lock_block(handle);
    CUresult result = native_driver->cuMemGetAllocationPropertiesFromHandle(
        properties, block ? block->pieces->memory : handle);
    return block ? unlock_with(result) : result;
}

CUresult backed_cuMemExportToShareableHandle(void *shareable, memory_handle handle,
                                             CUmemAllocationHandleType type,
                                             unsigned long long flags)
{
    struct block *block = lock_block(handle);
    if (block && check_sharing(block_device(block), block->sharing ? 0 : block->size))
        return unlock_with(CUDA_ERROR_OUT_OF_MEMORY);
    CUresult result = native_driver->cuMemExportToShareableHandle(
        shareable, block ? block->pieces->memory : handle, type, flags);
    if (block && !result)
        block_export(block);
    return block ? unlock_with(result) : result;
}

struct binding {
    memory_handle group;
    const CUdevice *device; // null for the first version of the call
    unsigned long long flags;
};

static CUresult bind_natively(struct binding to, size_t group_offset, memory_handle handle,
                              size_t offset, size_t size)
{
    return to.device ? native_driver->cuMulticastBindMem_v2(to.group, *to.device, group_offset,
                                                            handle, offset, size, to.flags)
                     : native_driver->cuMulticastBindMem(to.group, group_offset, handle, offset,
                                                         size, to.flags);
}

static CUresult bind_pieces(struct binding to, size_t group_offset, memory_handle handle,
                            size_t offset, size_t size)
{
    struct block *block = lock_block(handle);
    if (!block)
        return bind_natively(to, group_offset, handle, offset, size);
    struct span bound = {offset, size};
    CUresult result = size && span_covers((struct span){0, block->size}, bound)
                          ? CUDA_SUCCESS
                          : CUDA_ERROR_INVALID_VALUE;
    block_export(block);
    // Binding waits for the group's other processes, and the pieces stay as they are from now on.
    block->references++;
    blocks_unlock();
    for (size_t i = 0; !result && i < block->piece_count; i++) {
        const struct piece *piece = &block->pieces[i];
        struct span part = span_intersection(piece->span, bound);
        if (part.size)
            result = bind_natively(to, group_offset + part.start - offset, piece->memory,
                                   part.start - piece->span.start, part.size);
    }
    backed_cuMemRelease(handle);
    return result;
}

CUresult backed_cuMulticastBindMem(memory_handle group, size_t group_offset, memory_handle handle,
                                   size_t offset, size_t size, unsigned long long flags)
{
    return bind_pieces((struct binding){group, NULL, flags}, group_offset, handle, offset, size);
}

CUresult backed_cuMulticastBindMem_v2(memory_handle group, CUdevice device, size_t group_offset,
                                      memory_handle handle, size_t offset, size_t size,
                                      unsigned long long flags)
{
    return bind_pieces((struct binding){group, &device, flags}, group_offset, handle, offset, size);
}

static struct view *first_view(struct span span)
{
    return (struct view *)range_index_first(&views, span.start, span_end(span));
}

static struct view *next_view(const struct view *view, struct span span)
{
    return span_end(view->span) < span_end(span) ? first_view(span_after(span, view->span)) : NULL;
}

// Whether the program made all the views in the span, and it takes in each of them whole.
static bool has_only_whole_mappings(struct span span)
{
    const struct view *view = first_view(span);
    while (view && !view->is_allocation && span_covers(span, view->span))
        view = next_view(view, span);
    return !view;
}

CUresult backed_cuMemMap(CUdeviceptr start, size_t size, size_t offset, memory_handle handle,
                         unsigned long long flags)
{
    struct block *block = lock_block(handle);
    if (!block)
        return native_driver->cuMemMap(start, size, offset, handle, flags);
    if (flags || !size || !span_covers((struct span){0, block->size}, (struct span){offset, size}))
        return unlock_with(CUDA_ERROR_INVALID_VALUE);
    struct view *view = malloc(sizeof *view);
    if (view)
        *view = (struct view){.span = {start, size}, .offset = offset};
    CUresult result = view ? view_map(view, block) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result)
        free(view);
    return unlock_with(result);
}

// What lies between the views is the driver's, and goes first since only that can fail.
CUresult backed_cuMemUnmap(CUdeviceptr start, size_t size)
{
    struct span span = {start, size};
    blocks_lock();
    if (!first_view(span))
        return unlock_with(native_driver->cuMemUnmap(start, size));
    CUresult result = has_only_whole_mappings(span) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    for (struct span rest = span; rest.size && !result;) {
        const struct view *view = first_view(rest);
        uint64_t gap = view ? view->span.start - rest.start : rest.size;
        result = gap ? native_driver->cuMemUnmap(rest.start, gap) : CUDA_SUCCESS;
        rest = span_after(rest, view ? view->span : rest);
    }
    for (struct view *view; !result && (view = first_view(span)); free(view))
        view_unmap(view);
    return unlock_with(result);
}

static CUresult set_access(struct span span, const CUmemAccessDesc *grants, size_t count)
{
    blocks_lock();
    CUresult result = has_only_whole_mappings(span)
                          ? native_driver->cuMemSetAccess(span.start, span.size, grants, count)
                          : CUDA_ERROR_INVALID_VALUE;
    for (struct view *view = result ? NULL : first_view(span); view; view = next_view(view, span)) {
        for (const CUmemAccessDesc *grant = grants; grant < grants + count; grant++) {
            uint32_t bit = grant->location.type == CU_MEM_LOCATION_TYPE_DEVICE
                               ? 1U << (unsigned)grant->location.id % SWAP_GPU_LIMIT
                               : 0;
            bool writes = grant->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
            view->readers = grant->flags ? view->readers | bit : view->readers & ~bit;
            view->writers = writes ? view->writers | bit : view->writers & ~bit;
        }
    }
    return unlock_with(result);
}

CUresult backed_cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc *grants,
                               size_t count)
{
    CUresult result;
    RETRY(result, set_access((struct span){start, size}, grants, count), CURRENT_DEVICE);
    return result;
}

// The driver does not know of mappings that are swapped out.
CUresult backing_check_unused(CUdeviceptr start, size_t size)
{
    blocks_lock();
    return unlock_with(first_view((struct span){start, size}) ? CUDA_ERROR_INVALID_VALUE
                                                              : CUDA_SUCCESS);
}

CUresult backing_check_foreign(CUdeviceptr start, size_t size)
{
    blocks_lock();
    const struct view *view = first_view((struct span){start, size});
    return unlock_with(view && view->is_allocation ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS);
}

void backing_share(CUdeviceptr start, size_t size)
{
    struct span span = {start, size};
    blocks_lock();
    for (struct view *view = first_view(span); view; view = next_view(view, span))
        block_export(view->block);
    blocks_unlock();
}
