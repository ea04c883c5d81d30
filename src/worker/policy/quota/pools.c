// A pool is charged for what it reserves, which the driver changes at allocations and at waits.
// Each allocation holds its pool, whose memory stays until the last of them has gone.
#include <pthread.h>
#include <stdlib.h>

#include "worker/policy/quota/parts.h"

// Held while the driver is asked about a pool, so that none is destroyed meanwhile.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool any_was_used;

static uint64_t attribute(CUmemoryPool pool, CUmemPool_attribute which)
{
    cuuint64_t value = 0;
    return tracked_driver->cuMemPoolGetAttribute(pool, which, &value) ? 0 : value;
}

// Returns their growth since the last time.
static int64_t read_all(bool trims)
{
    int64_t growth = 0;
    struct quiet quiet = quiet_begin();
    pthread_mutex_lock(&lock);
    uint64_t *pools = objects_list(HANDLE_CUmemoryPool);
    for (const uint64_t *at = pools; at && *at; at++) {
        struct object *pool = object_lock(HANDLE(HANDLE_CUmemoryPool, *at));
        bool is_used = pool && (pool->holds || pool->charge);
        objects_unlock();
        if (is_used && trims)
            tracked_driver->cuMemPoolTrimTo((CUmemoryPool)*at, 0);
        uint64_t reserved =
            is_used ? attribute((CUmemoryPool)*at, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) : 0;
        if ((pool = object_lock(HANDLE(HANDLE_CUmemoryPool, *at)))) {
            growth += (int64_t)(reserved - pool->charge);
            pool->charge = reserved;
        }
        objects_unlock();
    }
    free(pools);
    pthread_mutex_unlock(&lock);
    quiet_end(quiet);
    return growth;
}

CUresult quota_read_pools(CUresult result, bool only_if_limited)
{
    if (atomic_load_explicit(&any_was_used, memory_order_relaxed) &&
        (!only_if_limited || quota_is_limited()))
        quota_adjust(read_all(false));
    return result;
}

void pools_trim(void)
{
    if (any_was_used)
        quota_adjust(read_all(true));
}

CUresult quota_lock_pools(struct quota_call *call)
{
    change_begin(call, 0);
    pthread_mutex_lock(&lock);
    return CUDA_SUCCESS;
}

CUresult quota_unlock_pools(struct quota_call *call, CUresult result)
{
    pthread_mutex_unlock(&lock);
    return quota_end(call, result);
}

CUresult quota_end_free(struct quota_call *call, CUresult result)
{
    return quota_read_pools(quota_end(call, result), false);
}

// Null if the driver will refuse the stream.
static CUmemoryPool pool_for(CUstream stream)
{
    CUcontext context;
    CUdevice device;
    CUmemoryPool pool = NULL;
    if (native_driver->cuStreamGetCtx(stream, &context) ||
        native_driver->cuCtxPushCurrent_v2(context))
        return NULL;
    if (!native_driver->cuCtxGetDevice(&device))
        tracked_driver->cuDeviceGetMemPool(&pool, device);
    native_driver->cuCtxPopCurrent_v2(&context);
    return pool;
}

CUresult quota_begin_pooled(struct quota_call *call, size_t size, CUmemoryPool named,
                            CUstream stream)
{
    call->is_open = false;
    if (stream_is_capturing(stream))
        return quota_check_graph_memory(size);
    struct quiet quiet = quiet_begin();
    CUmemoryPool pool = named ? named : pool_for(stream);
    uint64_t least =
        pool && quota_is_limited()
            ? sub_sat(size, sub_sat(attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT),
                                    attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT)))
            : 0;
    quiet_end(quiet);
    CUresult result = quota_begin(call, least);
    call->key = (uintptr_t)pool;
    return result;
}

// What a pool reserves beyond the allocation is trimmed before the verdict. It lets go of a refused
// one only once the stream has come to the free.
CUresult quota_admit_pooled(struct quota_call *call, CUresult result, struct handle made,
                            size_t size, CUstream stream)
{
    if (!call->is_open)
        return result;
    any_was_used = true;
    object_hold(made, HANDLE(HANDLE_CUmemoryPool, call->key));
    if (change_end(call, read_all(false)) || !made.value)
        return result;
    struct quiet quiet = quiet_begin();
    tracked_driver->cuMemFreeAsync(made.value, stream);
    native_driver->cuStreamSynchronize(stream);
    quiet_end(quiet);
    pools_trim();
    return quota_refuse(size);
}
