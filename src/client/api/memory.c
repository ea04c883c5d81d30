// Plain device memory, and that of other processes.
#include "client/api/host_memory.h"
#include "client/rpc/call.h"

static CUresult track(CUresult result, const CUdeviceptr *start, size_t size)
{
    if (!result)
        allocation_add((struct allocation){
            .span = {*start, size}, .kind = KIND_DEVICE, .context = this_thread.context});
    return result;
}

CUresult client_cuMemAlloc_v2(CUdeviceptr *start, size_t size)
{
    return track(rpc_cuMemAlloc_v2(start, size), start, size);
}

CUresult client_cuMemAllocPitch_v2(CUdeviceptr *start, size_t *pitch, size_t width, size_t height,
                                   unsigned element_size)
{
    CUresult result = rpc_cuMemAllocPitch_v2(start, pitch, width, height, element_size);
    return result ? result : track(result, start, *pitch * height);
}

CUresult client_cuMemFree_v2(CUdeviceptr start)
{
    if (!connection_started())
        return CUDA_ERROR_NOT_INITIALIZED;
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
