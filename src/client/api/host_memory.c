// Pinned and registered memory.
#include "client/api/host_memory.h"

#include "client/api/contexts.h"
#include "client/hostmem/pinned.h"
#include "client/hostmem/registered.h"
#include "client/hostmem/remote.h"
#include "client/rpc/waits.h"
#include "protocol/layout.h"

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

CUresult client_cuMemHostRegister_v2(void *start, size_t size, unsigned flags)
{
    CUresult result = context_check_current();
    if (result)
        return result;
    if (!start || !size || size > USER_ADDRESS_LIMIT || (uintptr_t)start > USER_ADDRESS_LIMIT)
        return CUDA_ERROR_INVALID_VALUE;
    if (flags & CU_MEMHOSTREGISTER_IOMEMORY)
        return REFUSE("CU_MEMHOSTREGISTER_IOMEMORY", "another device's memory cannot be shared");
    return registration_add((struct span){(uintptr_t)start, size}, flags);
}

CUresult host_memory_free(uint64_t start, enum memory_kind kind)
{
    CUresult missing =
        kind == KIND_REGISTERED ? CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED : CUDA_ERROR_INVALID_VALUE;
    struct allocation found;
    if (this_thread.in_callback)
        return CUDA_ERROR_NOT_PERMITTED;
    if (!allocation_describe(start, &found))
        return missing;
    if (found.kind != kind || found.span.start != start || !found.context)
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = contexts_drain();
    if (result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED || !allocation_take(&found))
        return result ? result : missing;
    if (kind == KIND_REGISTERED)
        return registration_remove(&found);
    pinned_free(&found);
    return result;
}

CUresult client_cuMemFreeHost(void *start)
{
    CUresult result = connection_check();
    return result || !start ? result : host_memory_free((uintptr_t)start, KIND_PINNED);
}

CUresult client_cuMemHostUnregister(void *start)
{
    CUresult result = connection_check();
    if (result || !start)
        return result ? result : CUDA_ERROR_INVALID_VALUE;
    return host_memory_free((uintptr_t)start, KIND_REGISTERED);
}

static CUresult describe(const void *pointer, const void *output, struct allocation *found)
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
    CUresult result = describe(pointer, flags, &found);
    if (result || found.kind == KIND_MANAGED)
        return result ? result : CUDA_ERROR_INVALID_VALUE;
    *flags = (found.kind == KIND_PINNED ? found.flags : found.flags & CU_MEMHOSTALLOC_PORTABLE) |
             CU_MEMHOSTALLOC_DEVICEMAP;
    return CUDA_SUCCESS;
}

CUresult client_cuMemHostGetDevicePointer_v2(CUdeviceptr *address, void *pointer, unsigned flags)
{
    struct allocation found;
    CUresult result = describe(pointer, flags ? NULL : address, &found);
    if (result)
        return result;
    remote_expose_allocation(&found);
    *address = found.device_start + ((uintptr_t)pointer - found.span.start);
    return CUDA_SUCCESS;
}
