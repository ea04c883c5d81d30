// Stream-ordered memory. What is in the driver's pools cannot be unmapped, so under swap a large
// allocation is a block that counts as its pool's. Once freed it waits there to be used again.
#include <stdlib.h>

#include "worker/backing/allocations.h"
#include "worker/backing/backing.h"
#include "worker/backing/shortage.h"

static struct pool *pools; // only those that no other process can see, and that have no size limit

static struct pool *find(CUmemoryPool handle)
{
    struct pool *pool = pools;
    while (pool && (!handle || pool->handle != handle))
        pool = pool->next;
    return pool;
}

static struct pool *add(CUmemoryPool handle, CUdevice device)
{
    struct pool *pool = pools;
    while (pool && (pool->handle || pool->reserved))
        pool = pool->next;
    if (!pool && (pool = malloc(sizeof *pool))) {
        pool->next = pools;
        pools = pool;
    }
    if (pool) {
        *pool = (struct pool){.next = pool->next, .handle = handle, .device = device};
        native_driver->cuMemPoolGetAttribute(handle, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                                             &pool->release_threshold);
    }
    return pool;
}

void backing_add_pool(CUmemoryPool pool, const CUmemPoolProps *properties)
{
    blocks_lock();
    if (properties && properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
        !properties->handleTypes && properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
        !properties->maxSize)
        add(pool, properties->location.id);
    blocks_unlock();
}

void backing_drop_pool(CUmemoryPool handle)
{
    blocks_lock();
    struct pool *pool = find(handle);
    if (pool) {
        pool->handle = NULL;
        pool->release_threshold = 0;
    }
    blocks_unlock();
    backing_trim_pools();
}

struct job {
    struct pool *pool;
    uint64_t size;
    unsigned long long stream_id;
    CUdeviceptr start;
};

// Null if the allocation is the driver's to make or to refuse.
static struct pool *pool_for(struct job *job, CUmemoryPool handle, CUstream stream)
{
    const struct driver *cuda = native_driver;
    CUdevice device;
    CUmemoryPool usual = NULL;
    if (!swap_is_on() || job->size <= SMALL_ALLOCATION_BYTES || stream_is_capturing(stream))
        return NULL;
    struct quiet quiet = quiet_begin();
    bool is_known = !cuda->cuStreamGetId(stream, &job->stream_id) &&
                    !cuda->cuStreamGetDevice(stream, &device) &&
                    !cuda->cuDeviceGetDefaultMemPool(&usual, device) &&
                    (handle || !cuda->cuDeviceGetMemPool(&handle, device));
    blocks_lock();
    struct pool *pool = is_known ? find(handle) : NULL;
    if (is_known && !pool && handle == usual)
        pool = add(handle, device);
    blocks_unlock();
    quiet_end(quiet);
    return pool && backs_memory_on(pool->device) ? pool : NULL;
}

static uint64_t drivers_figure(const struct pool *pool, CUmemPool_attribute attribute)
{
    cuuint64_t value = 0;
    native_driver->cuMemPoolGetAttribute(pool->handle, attribute, &value);
    return value;
}

static void hand_out(struct job *job, struct allocation *allocation)
{
    struct pool *pool = allocation->pool = job->pool;
    pool->used += job->size;
    pool->most_used = max_u64(pool->most_used,
                              pool->used + drivers_figure(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT));
    pool->most_reserved =
        max_u64(pool->most_reserved,
                pool->reserved + drivers_figure(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT));
    job->start = allocation->view.span.start;
}

// Blocks are neither split nor joined, so sizes that no longer recur must not pile up.
static CUresult make(void *argument)
{
    struct job *job = argument;
    struct allocation *allocation;
    retired_release(job->pool, job->pool->most_used + job->pool->most_used / 2);
    CUresult result = allocation_create(&allocation, job->pool->device, job->size);
    if (!result) {
        job->pool->reserved += allocation->view.span.size;
        hand_out(job, allocation);
    }
    return result;
}

// CUDA_ERROR_NOT_SUPPORTED leaves it to the driver.
static CUresult allocate(CUdeviceptr *start, size_t size, CUmemoryPool handle, CUstream stream)
{
    struct job job = {.size = size};
    if (!start || size > TIB || !(job.pool = pool_for(&job, handle, stream)))
        return CUDA_ERROR_NOT_SUPPORTED;
    struct quiet quiet = quiet_begin();
    blocks_lock();
    struct allocation *revived = allocation_revive(job.pool, size, job.stream_id);
    if (revived)
        hand_out(&job, revived);
    blocks_unlock();
    quiet_end(quiet);
    CUresult result = revived ? CUDA_SUCCESS : with_room(job.pool->device, size, make, &job);
    if (!result)
        *start = job.start;
    return !result || result == CUDA_ERROR_OUT_OF_MEMORY ? result : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult backed_cuMemAllocAsync(CUdeviceptr *start, size_t size, CUstream stream)
{
    CUresult result = allocate(start, size, NULL, stream);
    if (result == CUDA_ERROR_NOT_SUPPORTED)
        RETRY(result, native_driver->cuMemAllocAsync(start, size, stream), CURRENT_DEVICE);
    return result;
}

CUresult backed_cuMemAllocFromPoolAsync(CUdeviceptr *start, size_t size, CUmemoryPool pool,
                                        CUstream stream)
{
    CUresult result = pool ? allocate(start, size, pool, stream) : CUDA_ERROR_NOT_SUPPORTED;
    if (result == CUDA_ERROR_NOT_SUPPORTED)
        RETRY(result, native_driver->cuMemAllocFromPoolAsync(start, size, pool, stream),
              CURRENT_DEVICE);
    return result;
}

static CUresult retire(struct allocation *allocation, CUstream stream)
{
    const struct driver *cuda = native_driver;
    CUcontext context;
    CUevent event = NULL;
    CUresult result = cuda->cuStreamGetId(stream, &allocation->stream_id);
    if (result || (result = cuda->cuStreamGetCtx(stream, &context)) ||
        (result = cuda->cuCtxPushCurrent_v2(context)))
        return result;
    allocation->event_context = (CUcontext)objects_current_context().value;
    allocation->awaits_idle =
        cuda->cuEventCreate(&event, CU_EVENT_DISABLE_TIMING) || cuda->cuEventRecord(event, stream);
    cuda->cuCtxPopCurrent_v2(&context);
    allocation->unused_after = event;
    allocation_retire(allocation);
    return CUDA_SUCCESS;
}

// It takes memory from cuMemAlloc too.
CUresult backed_cuMemFreeAsync(CUdeviceptr start, CUstream stream)
{
    bool is_captured = stream_is_capturing(stream);
    struct quiet quiet = quiet_begin();
    blocks_lock();
    const struct view *view = view_at(start);
    bool is_ours = view && view->is_allocation;
    struct allocation *found = allocation_at(start);
    CUresult result = found && found->view.span.start == start && !found->opens && !is_captured
                          ? retire(found, stream)
                          : CUDA_ERROR_INVALID_VALUE;
    blocks_unlock();
    quiet_end(quiet);
    return is_ours ? result : native_driver->cuMemFreeAsync(start, stream);
}

void backing_trim_pools(void)
{
    if (!atomic_load_explicit(&retired_count, memory_order_relaxed))
        return;
    struct quiet quiet = quiet_begin();
    blocks_lock();
    retired_release(NULL, 0);
    blocks_unlock();
    quiet_end(quiet);
}

void backing_trim_pool(CUmemoryPool handle, size_t kept)
{
    struct quiet quiet = quiet_begin();
    blocks_lock();
    const struct pool *pool = find(handle);
    if (pool)
        retired_release(pool, kept);
    blocks_unlock();
    quiet_end(quiet);
}

void backing_set_in_pool(CUmemoryPool handle, CUmemPool_attribute attribute, const void *value)
{
    blocks_lock();
    struct pool *pool = value ? find(handle) : NULL;
    if (pool && attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)
        pool->release_threshold = *(const cuuint64_t *)value;
    else if (pool && attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)
        pool->most_reserved = pool->reserved;
    else if (pool && attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH)
        pool->most_used = pool->used;
    blocks_unlock();
}

void backing_add_to_pool(CUmemoryPool handle, CUmemPool_attribute attribute, void *value)
{
    cuuint64_t *figure = value;
    blocks_lock();
    const struct pool *pool = value ? find(handle) : NULL;
    if (pool && attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
        *figure += pool->reserved;
    else if (pool && attribute == CU_MEMPOOL_ATTR_USED_MEM_CURRENT)
        *figure += pool->used;
    else if (pool && attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)
        *figure =
            max_u64(max_u64(*figure, pool->most_reserved),
                    pool->reserved + drivers_figure(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT));
    else if (pool && attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH)
        *figure = max_u64(max_u64(*figure, pool->most_used),
                          pool->used + drivers_figure(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT));
    blocks_unlock();
}
