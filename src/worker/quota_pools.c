// A pool is charged for what it reserves, which the driver changes at allocations and at waits.
#include <stdlib.h>

#include "worker/quota_parts.h"

struct pool {
    struct pool *next;
    CUmemoryPool handle; // null once destroyed; its memory stays until its last allocation goes
    uint64_t reserved;
    size_t allocations;
};

// Held while the driver is asked about a pool, so that none is destroyed meanwhile.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct pool *pools;
static struct handle_map owners; // each allocation's pool
static atomic_bool any_pool;

static uint64_t attribute(CUmemoryPool pool, CUmemPool_attribute which)
{
    cuuint64_t value = 0;
    return below->cuMemPoolGetAttribute(pool, which, &value) ? 0 : value;
}

static struct pool *find(CUmemoryPool handle)
{
    struct pool *pool = pools;
    while (pool && pool->handle != handle)
        pool = pool->next;
    return pool;
}

// Returns their growth since the last time.
static int64_t read_all(bool trims)
{
    int64_t growth = 0;
    struct aside aside = aside_begin();
    pthread_mutex_lock(&lock);
    for (struct pool **link = &pools, *pool; (pool = *link);) {
        uint64_t reserved = pool->allocations ? pool->reserved : 0;
        if (pool->handle && trims)
            below->cuMemPoolTrimTo(pool->handle, 0);
        if (pool->handle)
            reserved = attribute(pool->handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT);
        growth += (int64_t)(reserved - pool->reserved);
        pool->reserved = reserved;
        if (pool->handle || pool->allocations) {
            link = &pool->next;
        } else {
            *link = pool->next;
            free(pool);
        }
    }
    pthread_mutex_unlock(&lock);
    aside_end(aside);
    return growth;
}

void pools_refresh(void)
{
    if (any_pool)
        quota_adjust(read_all(false));
}

void pools_trim(void)
{
    if (any_pool)
        quota_adjust(read_all(true));
}

static void note_allocation(CUmemoryPool handle, CUdeviceptr start)
{
    pthread_mutex_lock(&lock);
    struct pool *pool = find(handle);
    if (!pool && (pool = malloc(sizeof *pool))) {
        *pool = (struct pool){.next = pools, .handle = handle};
        pools = pool;
        any_pool = true;
    }
    if (pool && handle_map_put(&owners, start, pool))
        pool->allocations++;
    pthread_mutex_unlock(&lock);
}

static bool forget_allocation(CUdeviceptr start)
{
    if (!any_pool || !start)
        return false;
    pthread_mutex_lock(&lock);
    struct pool *pool = handle_map_take(&owners, start);
    if (pool)
        pool->allocations--;
    pthread_mutex_unlock(&lock);
    return pool;
}

CUresult pools_free(CUdeviceptr start)
{
    bool was_pooled = forget_allocation(start);
    CUresult result = below->cuMemFree_v2(start);
    if (was_pooled)
        pools_refresh();
    return result;
}

static CUresult free_async(CUdeviceptr start, CUstream stream)
{
    return forget_allocation(start) ? below->cuMemFreeAsync(start, stream)
                                    : memory_free_async(start, stream);
}

static uint64_t spare_in(CUmemoryPool pool)
{
    struct aside aside = aside_begin();
    uint64_t spare = less(attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT),
                          attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT));
    aside_end(aside);
    return spare;
}

// The pool lets go of it only once the stream has come to the free.
static void take_back(CUdeviceptr start, CUstream stream)
{
    struct aside aside = aside_begin();
    free_async(start, stream);
    below->cuStreamSynchronize(stream);
    aside_end(aside);
    pools_trim();
}

// What a pool reserves beyond the allocation is trimmed before the verdict.
static CUresult allocate_in(CUmemoryPool pool, CUdeviceptr *start, size_t size, CUstream stream,
                            bool pool_is_named)
{
    struct change change;
    uint64_t least = quota_is_limited() ? less(size, spare_in(pool)) : 0;
    CUresult result = change_begin(&change, round_down(least, GRANULE_BYTES));
    if (result)
        return result;
    result = pool_is_named ? below->cuMemAllocFromPoolAsync(start, size, pool, stream)
                           : below->cuMemAllocAsync(start, size, stream);
    bool made = !result && start && *start;
    if (made)
        note_allocation(pool, *start);
    if (change_end(&change, read_all(false)) || !made)
        return result;
    take_back(*start, stream);
    *start = 0;
    return quota_refuse(size);
}

// Null if the allocation would be a graph's, or if the driver will refuse the stream.
static CUmemoryPool pool_for(CUstream stream, bool *is_captured)
{
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    CUcontext context;
    CUdevice device;
    CUmemoryPool pool = NULL;
    struct aside aside = aside_begin();
    if (below->cuStreamIsCapturing(stream, &capture) || capture ||
        below->cuStreamGetCtx(stream, &context) || below->cuCtxPushCurrent_v2(context))
        context = NULL;
    else if (!below->cuCtxGetDevice(&device))
        below->cuDeviceGetMemPool(&pool, device);
    if (context)
        below->cuCtxPopCurrent_v2(&context);
    aside_end(aside);
    *is_captured = capture;
    return pool;
}

static CUresult allocate(CUdeviceptr *start, size_t size, CUstream stream)
{
    bool is_captured;
    CUmemoryPool pool = pool_for(stream, &is_captured);
    if (pool)
        return allocate_in(pool, start, size, stream, false);
    CUresult result = is_captured ? graphs_check_allocation(size) : CUDA_SUCCESS;
    return result ? result : below->cuMemAllocAsync(start, size, stream);
}

static CUresult allocate_from(CUdeviceptr *start, size_t size, CUmemoryPool pool, CUstream stream)
{
    bool is_captured;
    pool_for(stream, &is_captured);
    if (pool && !is_captured)
        return allocate_in(pool, start, size, stream, true);
    CUresult result = is_captured ? graphs_check_allocation(size) : CUDA_SUCCESS;
    return result ? result : below->cuMemAllocFromPoolAsync(start, size, pool, stream);
}

static CUresult destroy(CUmemoryPool handle)
{
    pthread_mutex_lock(&lock);
    CUresult result = below->cuMemPoolDestroy(handle);
    struct pool *pool = result ? NULL : find(handle);
    if (pool)
        pool->handle = NULL;
    pthread_mutex_unlock(&lock);
    pools_refresh();
    return result;
}

static CUresult then_refresh(CUresult result)
{
    if (atomic_load_explicit(&any_pool, memory_order_relaxed) && quota_is_limited())
        pools_refresh();
    return result;
}

static CUresult trim_to(CUmemoryPool pool, size_t kept)
{
    CUresult result = below->cuMemPoolTrimTo(pool, kept);
    pools_refresh();
    return result;
}

static CUresult await_stream(CUstream stream)
{
    return then_refresh(below->cuStreamSynchronize(stream));
}

static CUresult await_event(CUevent event)
{
    return then_refresh(below->cuEventSynchronize(event));
}

static CUresult await_own_context(void)
{
    return then_refresh(below->cuCtxSynchronize());
}

static CUresult await_context(CUcontext context)
{
    return then_refresh(below->cuCtxSynchronize_v2(context));
}

void quota_wrap_pools(struct driver *table)
{
    table->cuMemAllocAsync = allocate;
    table->cuMemAllocFromPoolAsync = allocate_from;
    table->cuMemFreeAsync = free_async;
    table->cuMemPoolDestroy = destroy;
    table->cuMemPoolTrimTo = trim_to;
    table->cuStreamSynchronize = await_stream;
    table->cuEventSynchronize = await_event;
    table->cuCtxSynchronize = await_own_context;
    table->cuCtxSynchronize_v2 = await_context;
}
