// Reservations and mappings, and the descriptors that share their memory.
#include "client/api/virtual_memory.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "base/range_index.h"
#include "client/hostmem/host_files.h"
#include "client/hostmem/host_mappings.h"
#include "client/rpc/call.h"
#include "client/state/address_space.h"
#include "client/state/allocations.h"
#include "os/shared_file.h"

static struct range_index reservations;
static pthread_mutex_t export_lock = PTHREAD_MUTEX_INITIALIZER; // pairs a call with its descriptor

// Libraries probe for this and the next and carry on, so neither is worth a warning.
CUresult check_handle_types(CUmemAllocationHandleType types)
{
    if (!(types & CU_MEM_HANDLE_TYPE_FABRIC))
        return CUDA_SUCCESS;
    log_once(LOG_INFO, "CU_MEM_HANDLE_TYPE_FABRIC is not supported: use a file descriptor");
    return CUDA_ERROR_NOT_SUPPORTED;
}

// NCCL asks for memory that it can share, and does without if that is refused.
static CUresult create_on_host(CUmemGenericAllocationHandle *handle, size_t size,
                               const CUmemAllocationProp *wanted, unsigned long long flags)
{
    int node;
    CUmemAllocationHandleType types = wanted->requestedHandleTypes;
    CUresult result = find_numa_node(&wanted->location, wanted->type, &node);
    if (result)
        return result;
    if (!handle || flags || (types && node == ANY_NUMA_NODE) ||
        types & ~CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || wanted->allocFlags.usage)
        return CUDA_ERROR_INVALID_VALUE;
    if (!types || !connection.remote)
        return host_memory_create(handle, size, node, types);
    log_once(LOG_INFO, "host memory that can be shared is not supported over a network; ask for "
                       "no type of handle");
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult client_cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                            const CUmemAllocationProp *wanted, unsigned long long flags)
{
    if (wanted && wanted->type == CU_MEM_ALLOCATION_TYPE_MANAGED) {
        log_once(LOG_INFO, "managed memory from cuMemCreate is not supported, since "
                           "concurrentManagedAccess is 0; use cuMemAllocManaged");
        return CUDA_ERROR_NOT_SUPPORTED;
    }
    CUresult result = wanted ? check_handle_types(wanted->requestedHandleTypes) : CUDA_SUCCESS;
    return result
               ?: wanted && is_on_host(&wanted->location)
                  ? create_on_host(handle, size, wanted, flags)
                  : rpc_cuMemCreate(handle, size, wanted, flags);
}

CUresult client_cuMemRelease(CUmemGenericAllocationHandle handle)
{
    return is_host_memory(handle) ? connection_check() ?: host_memory_release(handle)
                                  : rpc_cuMemRelease(handle);
}

CUresult client_cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties,
                                                       CUmemGenericAllocationHandle handle)
{
    return is_host_memory(handle) ? connection_check() ?: host_memory_describe(properties, handle)
                                  : rpc_cuMemGetAllocationPropertiesFromHandle(properties, handle);
}

CUresult client_cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address)
{
    return has_host_mapping((struct span){(uintptr_t)address, 1})
               ? host_mapping_retain(handle, (uintptr_t)address)
               : rpc_cuMemRetainAllocationHandle(handle, address);
}

CUresult client_cuMemGetAccess(unsigned long long *flags, const CUmemLocation *location,
                               CUdeviceptr address)
{
    return has_host_mapping((struct span){address, 1})
               ? host_mapping_get_access(flags, location, address)
               : rpc_cuMemGetAccess(flags, location, address);
}

CUresult client_cuMemAddressReserve(CUdeviceptr *start, size_t size, size_t alignment,
                                    CUdeviceptr hint, unsigned long long flags)
{
    // A hint that the driver took could put device memory where the program has its own.
    CUresult result = connection_check();
    if (!result)
        result = rpc_cuMemAddressReserve(
            start, size, alignment, address_is_workers(hint) ? hint : hint % PAGE_BYTES, flags);
    struct span *reservation = result ? NULL : malloc(sizeof *reservation);
    if (reservation) {
        *reservation = (struct span){*start, size};
        state_lock();
        if (!range_index_add(&reservations, reservation))
            free(reservation);
        state_unlock();
    }
    return result;
}

CUresult client_cuMemAddressFree(CUdeviceptr start, size_t size)
{
    if (has_host_mapping((struct span){start, size}))
        return CUDA_ERROR_INVALID_VALUE;
    state_lock();
    struct span *reservation = range_index_find(&reservations, start);
    if (reservation)
        range_index_remove(&reservations, reservation);
    state_unlock();
    free(reservation);
    return rpc_cuMemAddressFree(start, size);
}

CUresult client_cuMemMap(CUdeviceptr start, size_t size, size_t offset,
                         CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    struct allocation mapping = {.span = {start, size}, .kind = KIND_MAPPED};
    state_lock();
    const struct span *reservation = range_index_find(&reservations, start);
    mapping.reservation =
        reservation && span_covers(*reservation, mapping.span) ? reservation->start : 0;
    state_unlock();
    if (is_host_memory(handle))
        return connection_check()
                   ?: mapping.reservation && !flags
                      ? host_mapping_add(mapping.span, mapping.reservation, offset, handle)
                      : CUDA_ERROR_INVALID_VALUE;
    CUresult result = has_host_mapping(mapping.span)
                          ? CUDA_ERROR_INVALID_VALUE
                          : rpc_cuMemMap(start, size, offset, handle, flags);
    if (!result)
        allocation_add(mapping);
    return result;
}

// Drops the range's mappings, or else records which context may use them.
static void update_mappings(uint64_t start, uint64_t end, bool drops, struct context *context)
{
    state_lock();
    for (struct allocation *at; (at = allocation_first(start, end));) {
        start = at->span.start + at->span.size;
        if (at->kind == KIND_MAPPED && drops) {
            allocation_drop(at);
        } else if (at->kind == KIND_MAPPED) {
            at->context = context;
            free(at->answers);
            at->answers = NULL;
        }
    }
    state_unlock();
}

CUresult client_cuMemUnmap(CUdeviceptr start, size_t size)
{
    if (has_host_mapping((struct span){start, size}))
        return host_mappings_remove((struct span){start, size});
    update_mappings(start, start + size, true, NULL);
    return rpc_cuMemUnmap(start, size);
}

CUresult client_cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc *grants,
                               size_t count)
{
    if (has_host_mapping((struct span){start, size}))
        return host_mappings_set_access((struct span){start, size}, grants, count);
    update_mappings(start, start + size, false, NULL);
    CUresult result = rpc_cuMemSetAccess(start, size, grants, count);
    struct context *current = this_thread.context;
    bool full_access = false;
    for (size_t i = 0; !result && current && i < count; i++)
        if (grants[i].location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
            grants[i].location.id == current->device)
            full_access = grants[i].flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    update_mappings(start, start + size, false, full_access ? current : NULL);
    return result;
}

CUresult check_descriptor_type(CUmemAllocationHandleType type, bool has_operand)
{
    CUresult result = connection_check();
    if (!result)
        result = check_handle_types(type);
    if (!result && (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || !has_operand))
        result = CUDA_ERROR_INVALID_VALUE;
    return result;
}

static CUresult export_ticket(int *descriptor, CUmemGenericAllocationHandle memory,
                              CUmemoryPool pool, unsigned long long flags)
{
    struct ticket ticket;
    CUresult result = rpc_cvExportTicket(memory, pool, flags, &ticket);
    if (result)
        return result;
    int file = shared_file_create("culvert-ticket", sizeof ticket);
    if (file < 0 || pwrite(file, &ticket, sizeof ticket, 0) != sizeof ticket) {
        if (file >= 0)
            close(file);
        return CUDA_ERROR_OPERATING_SYSTEM;
    }
    *descriptor = file;
    return CUDA_SUCCESS;
}

CUresult import_ticket(CUmemGenericAllocationHandle *memory, CUmemoryPool *pool, void *descriptor,
                       unsigned long long flags)
{
    struct ticket ticket;
    struct stat facts;
    int file = (int)(intptr_t)descriptor;
    if (fstat(file, &facts) == 0 && facts.st_size == sizeof ticket &&
        pread(file, &ticket, sizeof ticket, 0) == sizeof ticket)
        return rpc_cvImportTicket(memory, pool, ticket, flags);
    return connection.remote
               ? REFUSE("importing a descriptor that no remote client made",
                        "it cannot cross a network; run the exporter on the same server")
               : CUDA_ERROR_NOT_FOUND;
}

CUresult export_descriptor(int *descriptor, CUmemAllocationHandleType type,
                           CUmemGenericAllocationHandle memory, CUmemoryPool pool,
                           unsigned long long flags)
{
    CUresult result = check_descriptor_type(type, descriptor);
    if (result || connection.remote)
        return result ? result : export_ticket(descriptor, memory, pool, flags);
    pthread_mutex_lock(&export_lock);
    result = pool ? rpc_cvExportPool(pool, flags) : rpc_cvExportMemory(memory, flags);
    if (!result && (*descriptor = connection_receive_file()) < 0)
        result = CUDA_ERROR_OPERATING_SYSTEM;
    pthread_mutex_unlock(&export_lock);
    return result;
}

CUresult client_cuMemExportToShareableHandle(void *descriptor, CUmemGenericAllocationHandle handle,
                                             CUmemAllocationHandleType type,
                                             unsigned long long flags)
{
    return is_host_memory(handle) ? check_descriptor_type(type, descriptor && !flags)
                                        ?: host_memory_export(descriptor, handle)
                                  : export_descriptor(descriptor, type, handle, NULL, flags);
}

CUresult client_cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle,
                                               void *descriptor, CUmemAllocationHandleType type)
{
    CUresult result = check_descriptor_type(type, handle)
                          ?: host_memory_import(handle, (int)(intptr_t)descriptor);
    if (result == CUDA_ERROR_NOT_FOUND)
        result = import_ticket(handle, NULL, descriptor, 0);
    return result != CUDA_ERROR_NOT_FOUND
               ? result
               : rpc_cvImportMemory(handle, connection_send_file((int)(intptr_t)descriptor));
}
