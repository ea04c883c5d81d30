// Stream-ordered pools. Those of device memory are the driver's, and those of host memory are
// hostmem/host_pools.c's.
#include "base/log.h"
#include "client/api/virtual_memory.h"
#include "client/hostmem/host_pools.h"
#include "client/hostmem/pinned.h"
#include "client/rpc/call.h"
#include "client/rpc/spares.h"
#include "client/rpc/waits.h"
#include "client/state/streams.h"
#include "protocol/shapes.h"

// Evaluates the expression with the lock held, and with `pool` for the handle.
#define WITH_HOST_POOL(handle, expression)                                                         \
    __extension__({                                                                                \
        CUresult outcome = connection_check();                                                     \
        if (!outcome) {                                                                            \
            pthread_mutex_lock(&host_files_lock);                                                  \
            struct host_pool *pool = host_pool_find(handle);                                       \
            outcome = pool ? (expression) : CUDA_ERROR_INVALID_VALUE;                              \
            pthread_mutex_unlock(&host_files_lock);                                                \
        }                                                                                          \
        outcome;                                                                                   \
    })

// Natively too, they need concurrentManagedAccess.
static CUresult check_type(CUmemAllocationType type)
{
    if (type != CU_MEM_ALLOCATION_TYPE_MANAGED)
        return CUDA_SUCCESS;
    log_once(LOG_INFO, "pools of managed memory are not supported, since concurrentManagedAccess "
                       "is 0; use cuMemAllocManaged");
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult client_cuMemPoolCreate(CUmemoryPool *handle, const CUmemPoolProps *wanted)
{
    CUresult result = wanted
                          ? check_type(wanted->allocType) ?: check_handle_types(wanted->handleTypes)
                          : CUDA_SUCCESS;
    if (result || !wanted || !is_on_host(&wanted->location))
        return result ? result : rpc_cuMemPoolCreate(handle, wanted);
    int node;
    if ((result = find_numa_node(&wanted->location, wanted->allocType, &node)))
        return result;
    // As natively, only a pool on a given node can be shared.
    if (!handle || wanted->usage || (wanted->handleTypes && node == ANY_NUMA_NODE) ||
        wanted->handleTypes & ~CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
        return CUDA_ERROR_INVALID_VALUE;
    struct host_pool *pool;
    pthread_mutex_lock(&host_files_lock);
    if (!(result = host_pool_create(&pool, node, wanted->maxSize))) {
        pool->is_exportable = wanted->handleTypes;
        *handle = pool->handle;
    }
    pthread_mutex_unlock(&host_files_lock);
    return result;
}

static CUresult destroy(struct host_pool *pool)
{
    if (pool->is_default)
        return CUDA_ERROR_INVALID_VALUE;
    pool->is_current = false;
    host_pool_destroy(pool);
    return CUDA_SUCCESS;
}

CUresult client_cuMemPoolDestroy(CUmemoryPool handle)
{
    return is_host_pool(handle) ? WITH_HOST_POOL(handle, destroy(pool))
                                : rpc_cuMemPoolDestroy(handle);
}

static CUresult get_host_pool(CUmemoryPool *handle, const CUmemLocation *location,
                              CUmemAllocationType type, bool wants_current)
{
    int node;
    CUresult result = handle ? find_numa_node(location, type, &node) : CUDA_ERROR_INVALID_VALUE;
    if (result)
        return result;
    struct host_pool *found = NULL;
    pthread_mutex_lock(&host_files_lock);
    for (struct host_pool *pool = host_pools; pool; pool = pool->next)
        if (pool->terms.numa_node == node &&
            ((wants_current && pool->is_current) || (!found && pool->is_default)))
            found = pool;
    if (!found && !(result = host_pool_create(&found, node, 0)))
        found->is_default = true;
    if (!result)
        *handle = found->handle;
    pthread_mutex_unlock(&host_files_lock);
    return result;
}

CUresult client_cuMemGetDefaultMemPool(CUmemoryPool *handle, CUmemLocation *location,
                                       CUmemAllocationType type)
{
    return check_type(type)
               ?: is_on_host(location) ? get_host_pool(handle, location, type, false)
                                       : rpc_cuMemGetDefaultMemPool(handle, location, type);
}

CUresult client_cuMemGetMemPool(CUmemoryPool *handle, CUmemLocation *location,
                                CUmemAllocationType type)
{
    return check_type(type)
               ?: is_on_host(location) ? get_host_pool(handle, location, type, true)
                                       : rpc_cuMemGetMemPool(handle, location, type);
}

static CUresult make_current(const struct host_pool *pool, int node)
{
    if (pool->terms.numa_node != node || pool->is_imported)
        return CUDA_ERROR_INVALID_VALUE;
    for (struct host_pool *each = host_pools; each; each = each->next)
        if (each->terms.numa_node == node)
            each->is_current = each == pool;
    return CUDA_SUCCESS;
}

CUresult client_cuMemSetMemPool(CUmemLocation *location, CUmemAllocationType type,
                                CUmemoryPool handle)
{
    int node;
    if (is_on_host(location))
        return check_type(type) ?: find_numa_node(location, type, &node)
                                ?: WITH_HOST_POOL(handle, make_current(pool, node));
    return is_host_pool(handle) ? CUDA_ERROR_INVALID_VALUE
                                : rpc_cuMemSetMemPool(location, type, handle);
}

CUresult client_cuDeviceSetMemPool(CUdevice device, CUmemoryPool handle)
{
    return is_host_pool(handle) ? CUDA_ERROR_INVALID_VALUE : rpc_cuDeviceSetMemPool(device, handle);
}

CUresult client_cuMemPoolTrimTo(CUmemoryPool handle, size_t kept)
{
    return is_host_pool(handle) ? WITH_HOST_POOL(handle, (host_pool_trim(pool, kept), CUDA_SUCCESS))
                                : rpc_cuMemPoolTrimTo(handle, kept);
}

static bool is_reuse_option(CUmemPool_attribute attribute)
{
    return attribute >= CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES &&
           attribute <= CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES;
}

static CUresult get_attribute(const struct host_pool *pool, CUmemPool_attribute attribute,
                              void *value)
{
    bool has_node = pool->terms.numa_node != ANY_NUMA_NODE;
    const uint64_t figures[] = {
        [CU_MEMPOOL_ATTR_RELEASE_THRESHOLD] = pool->release_threshold,
        [CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT] = pool->reserved,
        [CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH] = pool->most_reserved,
        [CU_MEMPOOL_ATTR_USED_MEM_CURRENT] = pool->used,
        [CU_MEMPOOL_ATTR_USED_MEM_HIGH] = pool->most_used,
        [CU_MEMPOOL_ATTR_ALLOCATION_TYPE] = CU_MEM_ALLOCATION_TYPE_PINNED,
        [CU_MEMPOOL_ATTR_EXPORT_HANDLE_TYPES] = pool->is_exportable
                                                    ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
                                                    : CU_MEM_HANDLE_TYPE_NONE,
        [CU_MEMPOOL_ATTR_LOCATION_ID] = has_node ? (uint64_t)pool->terms.numa_node : 0,
        [CU_MEMPOOL_ATTR_LOCATION_TYPE] =
            has_node ? CU_MEM_LOCATION_TYPE_HOST_NUMA : CU_MEM_LOCATION_TYPE_HOST,
        [CU_MEMPOOL_ATTR_MAX_POOL_SIZE] = pool->terms.max_size,
        [CU_MEMPOOL_ATTR_LOCALITY_DOMAIN_ID] = UINT64_MAX};
    bool driver_has_it = attribute <= CU_MEMPOOL_ATTR_USED_MEM_HIGH || driver_is_after_13_0();
    if (!value || !attribute || (unsigned)attribute >= COUNT_OF(figures) || !driver_has_it)
        return CUDA_ERROR_INVALID_VALUE;
    uint64_t figure =
        is_reuse_option(attribute) ? (uint64_t)pool->reuse_options[attribute] : figures[attribute];
    memcpy(value, &figure, pool_attribute_size(attribute));
    return CUDA_SUCCESS;
}

CUresult client_cuMemPoolGetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute,
                                      void *value)
{
    return is_host_pool(handle) ? WITH_HOST_POOL(handle, get_attribute(pool, attribute, value))
                                : rpc_cuMemPoolGetAttribute(handle, attribute, value);
}

// A block is reused only in its own stream, or once its free is known to have finished.
static CUresult set_attribute(struct host_pool *pool, CUmemPool_attribute attribute,
                              const void *value)
{
    if (!value)
        return CUDA_ERROR_INVALID_VALUE;
    if (is_reuse_option(attribute))
        pool->reuse_options[attribute] = *(const int *)value != 0;
    else if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)
        pool->release_threshold = *(const cuuint64_t *)value;
    else if (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH && !*(const cuuint64_t *)value)
        pool->most_reserved = pool->reserved;
    else if (attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH && !*(const cuuint64_t *)value)
        pool->most_used = pool->used;
    else
        return CUDA_ERROR_INVALID_VALUE;
    return CUDA_SUCCESS;
}

CUresult client_cuMemPoolSetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute,
                                      void *value)
{
    return is_host_pool(handle) ? WITH_HOST_POOL(handle, set_attribute(pool, attribute, value))
                                : rpc_cuMemPoolSetAttribute(handle, attribute, value);
}

CUresult client_cuMemPoolSetAccess(CUmemoryPool handle, const CUmemAccessDesc *grants, size_t count)
{
    return is_host_pool(handle)
               ? WITH_HOST_POOL(handle, host_access_set(&pool->access, grants, count))
               : rpc_cuMemPoolSetAccess(handle, grants, count);
}

CUresult client_cuMemPoolGetAccess(CUmemAccess_flags *flags, CUmemoryPool handle,
                                   CUmemLocation *location)
{
    return is_host_pool(handle)
               ? WITH_HOST_POOL(handle, host_access_get(&pool->access, flags, location))
               : rpc_cuMemPoolGetAccess(flags, handle, location);
}

// What a capture allocates belongs to its graph, and exists only while that says so.
static void track_from_pool(struct allocation record, CUstream stream, bool on_own_device)
{
    if (stream_is_capturing(stream)) {
        graphs_allocate = true;
        return;
    }
    state_lock();
    const struct stream *found = stream_find(stream);
    record.context = found && on_own_device ? found->context : NULL;
    state_unlock();
    allocation_add(record);
}

static CUresult allocate_in_stream(CUdeviceptr *start, size_t size, CUmemoryPool pool,
                                   CUstream stream)
{
    struct allocation record;
    spare_take(&record, (struct memory_request){KIND_POOL, size, pool, stream});
    CUresult result = CUDA_SUCCESS;
    if (record.was_spare)
        *start = record.span.start;
    else
        do
            result = pool ? rpc_cuMemAllocFromPoolAsync(start, size, pool, stream)
                          : rpc_cuMemAllocAsync(start, size, stream);
        while (result == CUDA_ERROR_OUT_OF_MEMORY && spares_release());
    if (!result && size) {
        record.span.start = *start;
        track_from_pool(record, stream, !pool || connection.device_count == 1);
    }
    return result;
}

CUresult client_cuMemAllocAsync(CUdeviceptr *start, size_t size, CUstream stream)
{
    return start ? allocate_in_stream(start, size, NULL, stream)
                 : rpc_cuMemAllocAsync(start, size, stream);
}

// The context to pin with, which is the stream's if that is known.
static CUresult check_stream(CUstream handle, struct context **context)
{
    if (this_thread.in_callback)
        return CUDA_ERROR_NOT_PERMITTED;
    state_lock();
    const struct stream *stream = stream_find(handle);
    *context = stream ? stream->context : context_next(NULL);
    state_unlock();
    return stream ? CUDA_SUCCESS : rpc_cuStreamGetFlags(handle, &(unsigned){0});
}

static CUresult allocate_on_host(struct host_pool *pool, CUdeviceptr *start, size_t size,
                                 CUstream stream)
{
    struct context *current = this_thread.context;
    struct context *context;
    CUresult result =
        start && !pool->is_imported ? check_stream(stream, &context) : CUDA_ERROR_INVALID_VALUE;
    if (result)
        return result;
    if (stream_is_capturing(stream))
        return REFUSE("allocating from a pool of host memory in a capture",
                      "allocate before it begins");
    *start = 0;
    this_thread.context = context;
    result = size ? host_pool_allocate(pool, start, size, stream) : CUDA_SUCCESS;
    this_thread.context = current;
    return result;
}

CUresult client_cuMemAllocFromPoolAsync(CUdeviceptr *start, size_t size, CUmemoryPool handle,
                                        CUstream stream)
{
    if (is_host_pool(handle))
        return WITH_HOST_POOL(handle, allocate_on_host(pool, start, size, stream));
    return start && handle ? allocate_in_stream(start, size, handle, stream)
                           : rpc_cuMemAllocFromPoolAsync(start, size, handle, stream);
}

CUresult client_cuMemFreeAsync(CUdeviceptr start, CUstream stream)
{
    if (is_from_host_pool(start))
        return check_stream(stream, &(struct context *){0})
                   ?: stream_is_capturing(stream) ? CUDA_ERROR_INVALID_VALUE
                                                  : host_pool_free(start, &stream);
    return spare_keep(start, KIND_POOL, stream) ? CUDA_SUCCESS : rpc_cuMemFreeAsync(start, stream);
}

static CUresult export_pool(const struct host_pool *pool, int *descriptor)
{
    return pool->is_exportable && descriptor ? host_file_export(descriptor, pool->file)
                                             : CUDA_ERROR_INVALID_VALUE;
}

CUresult client_cuMemPoolExportToShareableHandle(void *descriptor, CUmemoryPool handle,
                                                 CUmemAllocationHandleType type,
                                                 unsigned long long flags)
{
    if (!is_host_pool(handle))
        return export_descriptor(handle ? descriptor : NULL, type, 0, handle, flags);
    return check_descriptor_type(type, !flags) ?: refuse_remote_sharing() ?: WITH_HOST_POOL(handle, export_pool(pool, descriptor));
}

// CUDA_ERROR_NOT_FOUND if it is no pool of host memory.
static CUresult import_pool(CUmemoryPool *handle, int descriptor)
{
    struct host_pool *pool;
    pthread_mutex_lock(&host_files_lock);
    CUresult result = host_pool_import(&pool, descriptor);
    if (!result && (result = refuse_remote_sharing()))
        host_pool_destroy(pool);
    if (!result)
        *handle = pool->handle;
    pthread_mutex_unlock(&host_files_lock);
    shares_with_other_processes |= !result;
    return result;
}

CUresult client_cuMemPoolImportFromShareableHandle(CUmemoryPool *handle, void *descriptor,
                                                   CUmemAllocationHandleType type,
                                                   unsigned long long flags)
{
    int file = (int)(intptr_t)descriptor;
    CUresult result = check_descriptor_type(type, handle) ?: import_pool(handle, file);
    if (result == CUDA_ERROR_NOT_FOUND)
        result = import_ticket(NULL, handle, descriptor, flags);
    return result != CUDA_ERROR_NOT_FOUND
               ? result
               : rpc_cvImportPool(handle, connection_send_file(file), flags);
}

CUresult client_cuMemPoolExportPointer(CUmemPoolPtrExportData *data, CUdeviceptr start)
{
    return data && is_from_host_pool(start) ? host_pool_export_block(data, start)
                                            : rpc_cuMemPoolExportPointer(data, start);
}

static CUresult import_block(struct host_pool *pool, CUdeviceptr *start,
                             const CUmemPoolPtrExportData *data)
{
    struct context *current = borrow_context_for_pinning();
    CUresult result =
        start && data ? host_pool_import_block(pool, start, data) : CUDA_ERROR_INVALID_VALUE;
    this_thread.context = current;
    return result;
}

CUresult client_cuMemPoolImportPointer(CUdeviceptr *start, CUmemoryPool handle,
                                       CUmemPoolPtrExportData *data)
{
    return is_host_pool(handle) ? WITH_HOST_POOL(handle, import_block(pool, start, data))
                                : rpc_cuMemPoolImportPointer(start, handle, data);
}
