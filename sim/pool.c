// Stream-ordered allocation. Graphs cannot allocate.
#include "allocation.h"
#include "capture.h"
#include "device.h"
#include "ledger.h"
#include "stream.h"

// It owns its allocations, which outlive their context.
struct CUmemPoolHandle_st {
    struct object object;
    cuuint64_t release_threshold;
    CUdevice device;
    uint64_t spare;    // freed, but kept in reserve
    bool is_destroyed; // it stays, for the allocations that outlive it
};

static struct object_kind pool_kind = {.size = sizeof(struct CUmemPoolHandle_st)};

static bool is_pool(CUmemoryPool pool)
{
    return object_is(pool, &pool_kind) && !pool->is_destroyed;
}

static CUmemoryPool default_pool(CUdevice device)
{
    static CUmemoryPool pools[SIM_DEVICE_LIMIT];
    if (!pools[device])
        pools[device] = object_new(&pool_kind, NULL);
    pools[device]->device = device;
    return pools[device];
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice device)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    return ANSWER(pool, default_pool(device));
}

static CUmemoryPool chosen_pools[SIM_DEVICE_LIMIT];

static CUmemoryPool current_pool(CUdevice device)
{
    return chosen_pools[device] ? chosen_pools[device] : default_pool(device);
}

CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice device)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    return ANSWER(pool, current_pool(device));
}

CUresult cuDeviceSetMemPool(CUdevice device, CUmemoryPool pool)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    REQUIRE(is_pool(pool) && pool->device == device, INVALID_VALUE);
    chosen_pools[device] = pool;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *wanted)
{
    ENTER(NEED_INIT);
    REQUIRE(pool && wanted && wanted->allocType == CU_MEM_ALLOCATION_TYPE_PINNED, INVALID_VALUE);
    REQUIRE(wanted->location.type == CU_MEM_LOCATION_TYPE_DEVICE, NOT_SUPPORTED);
    TRY(device_check(wanted->location.id));
    *pool = object_new(&pool_kind, NULL);
    (*pool)->device = wanted->location.id;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute which, void *value)
{
    ENTER(NEED_INIT);
    REQUIRE(is_pool(pool) && value, INVALID_VALUE);
    REQUIRE(which == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, NOT_SUPPORTED);
    pool->release_threshold = *(cuuint64_t *)value;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute which, void *value)
{
    ENTER(NEED_INIT);
    REQUIRE(is_pool(pool), INVALID_VALUE);
    const CUmemPool_attribute first_new = CU_MEMPOOL_ATTR_ALLOCATION_TYPE;
    REQUIRE(which < attribute_limit(first_new, CU_MEMPOOL_ATTR_LOCALITY_DOMAIN_ID + 1),
            INVALID_VALUE);
    if (which == CU_MEMPOOL_ATTR_MAX_POOL_SIZE)
        return ANSWER((cuuint64_t *)value, 0);
    if (which >= first_new)
        return ANSWER((int *)value, 1);
    if (which == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)
        return ANSWER((cuuint64_t *)value, pool->release_threshold);
    bool reserved = which == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT;
    REQUIRE(reserved || which == CU_MEMPOOL_ATTR_USED_MEM_CURRENT, NOT_SUPPORTED);
    cuuint64_t used = reserved ? pool->spare : 0;
    const struct allocation *allocation = NULL;
    while ((allocation = object_next_child(pool, &allocation_kind, allocation)))
        used += round_up(allocation->span.size, reserved ? PAGE_BYTES : 1);
    return ANSWER((cuuint64_t *)value, used);
}

static void release_spare(CUmemoryPool pool, uint64_t most)
{
    uint64_t bytes = min_u64(pool->spare, most);
    ledger_refund(device_physical(pool->device), bytes);
    pool->spare -= bytes;
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t kept)
{
    ENTER(NEED_INIT);
    REQUIRE(is_pool(pool), INVALID_VALUE);
    release_spare(pool, sub_sat(pool->spare, kept));
    return CUDA_SUCCESS;
}

CUresult cuMemPoolDestroy(CUmemoryPool pool)
{
    ENTER(NEED_INIT);
    REQUIRE(is_pool(pool) && pool != default_pool(pool->device), INVALID_VALUE);
    release_spare(pool, pool->spare);
    pool->is_destroyed = true;
    pool->release_threshold = 0;
    if (chosen_pools[pool->device] == pool)
        chosen_pools[pool->device] = NULL;
    return CUDA_SUCCESS;
}

static CUresult allocate(CUdeviceptr *address, size_t size, CUmemoryPool pool, CUstream stream)
{
    struct allocation *allocation;
    REQUIRE(address && is_pool(pool), INVALID_VALUE);
    TRY(stream->context->fault);
    TRY(capture_forbid_on_stream(stream));
    if (!size)
        return ANSWER(address, 0);
    release_spare(pool, round_up(size, PAGE_BYTES));
    TRY(allocation_create(&allocation, MEMORY_POOLED, size, stream->context, pool));
    allocation->pool = pool;
    return ANSWER(address, allocation->span.start);
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream)
{
    ENTER(NEED_INIT);
    TRY(stream_resolve(&call, &stream));
    return allocate(address, size, current_pool(stream->context->device), stream);
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t size, CUmemoryPool pool,
                                 CUstream stream)
{
    ENTER(NEED_INIT);
    TRY(stream_resolve(&call, &stream));
    return allocate(address, size, pool, stream);
}

static CUresult run_free(struct work *work, CUcontext context)
{
    struct allocation *allocation = work->object.handle;
    pthread_mutex_lock(&sim_lock);
    if (allocation->object.id == work->object.id) {
        CUmemoryPool pool = allocation->pool;
        uint64_t size = round_up(allocation->span.size, PAGE_BYTES);
        object_drop(allocation);
        if (pool && pool->spare + size <= pool->release_threshold &&
            ledger_charge(device_physical(pool->device), size))
            pool->spare += size;
    }
    pthread_mutex_unlock(&sim_lock);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream)
{
    ENTER(NEED_INIT);
    TRY(stream_resolve(&call, &stream));
    TRY(capture_forbid_on_stream(stream));
    if (!address)
        return CUDA_SUCCESS;
    struct allocation *found = allocation_at(address);
    REQUIRE(found && found->span.start == address, INVALID_VALUE);
    REQUIRE(found->kind == MEMORY_POOLED || found->kind == MEMORY_DEVICE, INVALID_VALUE);
    struct work *work = work_new(run_free, CU_GRAPH_NODE_TYPE_MEM_FREE, 0);
    work->object.handle = found;
    work->object.id = found->object.id;
    return stream_submit(stream, work);
}
