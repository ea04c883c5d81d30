// Plain device memory, and that of other processes.
#include "client/api/host_memory.h"
#include "client/hostmem/host_pools.h"
#include "client/rpc/call.h"
#include "client/rpc/spares.h"

CUresult client_cuMemAlloc_v2(CUdeviceptr *start, size_t size)
{
    struct allocation record;
    spare_take(&record, (struct memory_request){.kind = KIND_DEVICE, .size = start ? size : 0});
    CUresult result = CUDA_SUCCESS;
    if (start && record.was_spare)
        *start = record.span.start;
    else
        while ((result = rpc_cuMemAlloc_v2(start, size)) == CUDA_ERROR_OUT_OF_MEMORY &&
               spares_release())
            ;
    if (!result && start) {
        record.span.start = *start;
        allocation_add(record);
    }
    return result;
}

CUresult client_cuMemAllocPitch_v2(CUdeviceptr *start, size_t *pitch, size_t width, size_t height,
                                   unsigned element_size)
{
    CUresult result = rpc_cuMemAllocPitch_v2(start, pitch, width, height, element_size);
    if (!result)
        allocation_add((struct allocation){.span = {*start, *pitch * height},
                                           .kind = KIND_DEVICE,
                                           .context = this_thread.context});
    return result;
}

CUresult client_cuMemFree_v2(CUdeviceptr start)
{
    if (!connection_started())
        return CUDA_ERROR_NOT_INITIALIZED;
    if (is_from_host_pool(start))
        return host_pool_free(start, NULL);
    if (spare_keep(start, KIND_DEVICE, NULL))
        return CUDA_SUCCESS;
    return drop_allocation_at(start) == KIND_MANAGED ? host_memory_free(start, KIND_MANAGED)
                                                     : rpc_cuMemFree_v2(start);
}

CUresult client_cuMemGetAddressRange_v2(CUdeviceptr *start, size_t *size, CUdeviceptr address)
{
    struct allocation found;
    if (!connection_started() || !allocation_describe(address, &found) ||
        (!kind_is_host(found.kind) &&
         (found.kind != KIND_DEVICE || found.context != this_thread.context || !may_shortcut())))
        return rpc_cuMemGetAddressRange_v2(start, size, address);
    if (start)
        *start = found.span.start;
    if (size)
        *size = found.span.size;
    return CUDA_SUCCESS;
}

CUresult client_cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr start)
{
    shares_with_other_processes = true;
    return rpc_cuIpcGetMemHandle(handle, start);
}

static CUresult track_opened(CUresult result, const CUdeviceptr *opened)
{
    CUdeviceptr start;
    size_t size;
    shares_with_other_processes = true;
    if (!result && !rpc_cuMemGetAddressRange_v2(&start, &size, *opened))
        allocation_add((struct allocation){.span = {start, size},
                                           .kind = KIND_DEVICE,
                                           .context = this_thread.context,
                                           .imported = true});
    return result;
}

CUresult client_cuIpcOpenMemHandle(CUdeviceptr *start, CUipcMemHandle handle, unsigned flags)
{
    return track_opened(rpc_cuIpcOpenMemHandle(start, handle, flags), start);
}

CUresult client_cuIpcOpenMemHandle_v2(CUdeviceptr *start, CUipcMemHandle handle, unsigned flags)
{
    return track_opened(rpc_cuIpcOpenMemHandle_v2(start, handle, flags), start);
}

// The driver counts opens. If this is not the last close, the memory is merely not cached.
CUresult client_cuIpcCloseMemHandle(CUdeviceptr start)
{
    drop_allocation_at(start);
    return rpc_cuIpcCloseMemHandle(start);
}
