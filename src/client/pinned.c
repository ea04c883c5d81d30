#include "client/pinned.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/handle_map.h"
#include "base/maps.h"
#include "client/call.h"
#include "client/contexts.h"
#include "client/mirrors.h"
#include "client/pinned_limits.h"
#include "client/remote.h"
#include "wire/copy_pool.h"
#include "wire/layout.h"
#include "wire/shared_file.h"

#define SMALLEST_BLOCK 512
#define LARGEST_BLOCK (256 * KIB)
#define SMALLEST_SLAB (256 * KIB)
#define BLOCKS_IN_LARGEST_SLAB 4
#define PLACEMENT_TRIES 8
#define COSTLY_TO_FILL (128 * MIB)
#define CLASH_STEP (64 * MIB)

// Either one large allocation, or a slab of equal blocks that lasts as long as its context.
struct chunk {
    struct span span;
    struct context *context;
    struct chunk *next; // in the list of slabs that have a free block, or of chunks to release
    size_t block_size;  // zero for a large allocation
    size_t free_count;
    uint16_t free_blocks[];
};

static struct handle_map chunks;
static struct chunk *roomy_slabs;

// Where the worker has something of its own, this process holds the addresses and tries lower.
static CUresult map_on_both_sides(int file, struct span *span)
{
    CUresult result = CUDA_ERROR_ALREADY_MAPPED;
    for (int try = 0; try < PLACEMENT_TRIES && result == CUDA_ERROR_ALREADY_MAPPED; try++) {
        void *pages = shared_file_map_aligned(file, 0, span->size);
        if (!pages) {
            explain_shared_memory_failure(span->size);
            return CUDA_ERROR_OUT_OF_MEMORY;
        }
        span->start = (uintptr_t)pages;
        result = worker_map(file, (struct span){0, span->size}, &span->start);
        if (result == CUDA_ERROR_ALREADY_MAPPED) {
            return_to_hold(*span);
            hold_addresses((struct span){span->start - CLASH_STEP, CLASH_STEP});
        } else if (result) {
            munmap(pages, span->size);
        }
    }
    return result == CUDA_ERROR_ALREADY_MAPPED ? CUDA_ERROR_OUT_OF_MEMORY : result;
}

static void unmap_on_both_sides(struct span span)
{
    worker_unmap(span);
    munmap((void *)span.start, span.size);
}

// An older server has no quotas, and does not know the call.
static bool quota_forbids(size_t size, bool is_optional)
{
    return rpc_cvMayPin(size, is_optional) == CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult pin_pages(struct span *span)
{
    if ((span->size >= COSTLY_TO_FILL && quota_forbids(span->size, false)) ||
        !pinned_memory_has_room(span->size))
        return CUDA_ERROR_OUT_OF_MEMORY;
    int file = shared_file_create("culvert-pinned", span->size);
    if (file < 0) {
        explain_shared_memory_failure(span->size);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    CUresult result = map_on_both_sides(file, span);
    close(file);
    if (result)
        return result;
    pool_populate((void *)span->start, span->size); // so the pages count against this process
    result = rpc_cuMemHostRegister_v2((void *)span->start, span->size,
                                      CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    if (result == CUDA_ERROR_OUT_OF_MEMORY || result == CUDA_ERROR_OPERATING_SYSTEM) {
        if (!quota_forbids(span->size, false))
            explain_pinning_failure(span->size);
        result = CUDA_ERROR_OUT_OF_MEMORY;
    }
    if (result)
        unmap_on_both_sides(*span);
    return result;
}

static CUresult make_chunk(size_t size, size_t block_size, struct chunk **made)
{
    size_t blocks = block_size ? size / block_size : 0;
    struct chunk *chunk = malloc(sizeof *chunk + blocks * sizeof *chunk->free_blocks);
    if (!chunk)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *chunk = (struct chunk){{0, size}, this_thread.context, NULL, block_size, blocks};
    for (size_t i = 0; i < blocks; i++)
        chunk->free_blocks[i] = (uint16_t)(blocks - 1 - i);
    CUresult result = pin_pages(&chunk->span);
    if (result) {
        free(chunk);
        return result;
    }
    state_lock();
    handle_map_put(&chunks, chunk->span.start, chunk);
    if (blocks) {
        chunk->next = roomy_slabs;
        roomy_slabs = chunk;
    }
    state_unlock();
    *made = chunk;
    return CUDA_SUCCESS;
}

static bool take_block(size_t block_size, struct allocation *allocation)
{
    state_lock();
    struct chunk **link = &roomy_slabs;
    while (*link && ((*link)->block_size != block_size || (*link)->context != this_thread.context))
        link = &(*link)->next;
    struct chunk *slab = allocation->chunk = *link;
    if (slab) {
        allocation->span.start =
            slab->span.start + slab->free_blocks[--slab->free_count] * block_size;
        if (!slab->free_count)
            *link = slab->next;
    }
    state_unlock();
    return slab;
}

static CUresult place(struct allocation *allocation)
{
    size_t size = allocation->span.size;
    CUresult result = CUDA_SUCCESS;
    if (size > LARGEST_BLOCK) {
        result = make_chunk(round_up(size, PAGE_BYTES), 0, &allocation->chunk);
        allocation->span.start = result ? 0 : allocation->chunk->span.start;
        return result;
    }
    size_t block_size = SMALLEST_BLOCK;
    while (block_size < size)
        block_size *= 2;
    for (struct chunk *slab; !result && !take_block(block_size, allocation);)
        result = make_chunk(larger(SMALLEST_SLAB, BLOCKS_IN_LARGEST_SLAB * block_size), block_size,
                            &slab);
    if (!result) // as the driver's is in practice
        memset((void *)allocation->span.start, 0, size);
    return result;
}

static void give_back(const struct allocation *allocation)
{
    struct chunk *chunk = allocation->chunk;
    bool is_slab = chunk->block_size;
    state_lock();
    if (!is_slab) {
        handle_map_take(&chunks, chunk->span.start);
    } else {
        if (!chunk->free_count) {
            chunk->next = roomy_slabs;
            roomy_slabs = chunk;
        }
        chunk->free_blocks[chunk->free_count++] =
            (uint16_t)((allocation->span.start - chunk->span.start) / chunk->block_size);
    }
    state_unlock();
    if (!is_slab) {
        context_unregister_host(chunk->context, chunk->span.start);
        unmap_on_both_sides(chunk->span);
        free(chunk);
    }
}

static CUresult allocate(void **start, struct allocation allocation)
{
    if (allocation.span.size >= USER_ADDRESS_LIMIT)
        return CUDA_ERROR_OUT_OF_MEMORY;
    allocation.context = this_thread.context;
    CUresult result = place(&allocation);
    if (result)
        return result;
    allocation.device_start = allocation.span.start;
    if (!allocation_add(allocation)) {
        give_back(&allocation);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    if (allocation.internal || mirrors_are_strict())
        remote_tell_of(allocation.internal ? NOTE_SEAL : NOTE_EXPOSE, allocation.span);
    *start = (void *)allocation.span.start;
    return CUDA_SUCCESS;
}

CUresult pinned_allocate(void **start, size_t size, enum memory_kind kind, unsigned flags)
{
    return allocate(start, (struct allocation){.span.size = size, .kind = kind, .flags = flags});
}

// The program did not ask for it, so it must not spoil a capture.
CUresult pinned_allocate_internal(void **start, size_t size)
{
    if (quota_forbids(size, true))
        return CUDA_ERROR_OUT_OF_MEMORY;
    uint8_t capture_mode = this_thread.capture_mode;
    this_thread.capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    CUresult result = allocate(
        start, (struct allocation){.span.size = size, .kind = KIND_PINNED, .internal = true});
    this_thread.capture_mode = capture_mode;
    return result;
}

CUresult pinned_free(uint64_t start, enum memory_kind kind)
{
    if (this_thread.in_callback)
        return CUDA_ERROR_NOT_PERMITTED;
    struct allocation found;
    if (!allocation_describe(start, &found) || found.span.start != start || found.kind != kind)
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = context_drain(found.context);
    if (!allocation_take(&found))
        return CUDA_ERROR_INVALID_VALUE;
    give_back(&found);
    return result;
}

struct ending {
    const struct context *context;
    struct chunk *chunks;
};

static bool collect_if_in(void *value, void *argument)
{
    struct chunk *chunk = value;
    struct ending *ending = argument;
    if (chunk->context != ending->context)
        return false;
    chunk->next = ending->chunks;
    ending->chunks = chunk;
    return true;
}

void pinned_release_all(struct context *context)
{
    for (struct allocation taken = {0}; allocation_take_next(context, false, &taken);)
        ;
    struct ending ending = {context, NULL};
    state_lock();
    for (struct chunk **link = &roomy_slabs; *link;) {
        if ((*link)->context == context)
            *link = (*link)->next;
        else
            link = &(*link)->next;
    }
    handle_map_sweep(&chunks, collect_if_in, &ending);
    state_unlock();
    while (ending.chunks) {
        struct chunk *chunk = ending.chunks;
        ending.chunks = chunk->next;
        unmap_on_both_sides(chunk->span);
        free(chunk);
    }
}

CUresult client_cuMemHostAlloc(void **start, size_t size, unsigned flags)
{
    const unsigned known =
        CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED;
    CUresult result = context_check_current();
    if (result || !start || flags & ~known)
        return result ? result : CUDA_ERROR_INVALID_VALUE;
    *start = NULL;
    return size ? pinned_allocate(start, size, KIND_PINNED, flags) : CUDA_SUCCESS;
}

CUresult client_cuMemAllocHost_v2(void **start, size_t size)
{
    return client_cuMemHostAlloc(start, size, 0);
}

CUresult client_cuMemFreeHost(void *start)
{
    CUresult result = connection_check();
    return result || !start ? result : pinned_free((uintptr_t)start, KIND_PINNED);
}

static CUresult describe_host(const void *pointer, const void *output, struct allocation *found)
{
    CUresult result = context_check_current();
    if (!result &&
        (!output || !allocation_describe((uintptr_t)pointer, found) || !kind_is_host(found->kind)))
        result = CUDA_ERROR_INVALID_VALUE;
    return result;
}

// With unified addressing all pinned memory is mapped.
CUresult client_cuMemHostGetFlags(unsigned *flags, void *pointer)
{
    struct allocation found;
    CUresult result = describe_host(pointer, flags, &found);
    if (result || found.kind == KIND_MANAGED)
        return result ? result : CUDA_ERROR_INVALID_VALUE;
    *flags = (found.kind == KIND_PINNED ? found.flags : found.flags & CU_MEMHOSTALLOC_PORTABLE) |
             CU_MEMHOSTALLOC_DEVICEMAP;
    return CUDA_SUCCESS;
}

CUresult client_cuMemHostGetDevicePointer_v2(CUdeviceptr *address, void *pointer, unsigned flags)
{
    struct allocation found;
    CUresult result = describe_host(pointer, flags ? NULL : address, &found);
    if (!result && found.kind == KIND_REGISTERED)
        result = mirrors_expose(found.span);
    if (result)
        return result;
    if (!found.exposed)
        remote_expose((struct span){found.device_start, found.span.size});
    *address = found.device_start + ((uintptr_t)pointer - found.span.start);
    return CUDA_SUCCESS;
}
