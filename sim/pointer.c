// Questions about an address.
#include "allocation.h"
#include "context.h"

static CUresult put_32(void *output, uint32_t value)
{
    memcpy(output, &value, sizeof value);
    return CUDA_SUCCESS;
}

static CUresult put_64(void *output, uint64_t value)
{
    memcpy(output, &value, sizeof value);
    return CUDA_SUCCESS;
}

static CUresult describe(void *output, CUpointer_attribute which, CUdeviceptr address,
                         const struct allocation *found)
{
    bool on_host = allocation_is_on_host(found);
    switch (which) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        return put_64(output, found->pool ? 0 : (uintptr_t)found->context);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        return put_32(output, on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        return put_64(output, address);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
        return put_64(output, on_host || found->kind == MEMORY_MANAGED ? address : 0);
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
        return put_32(output, found->sync_memops);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        return put_64(output, found->object.id);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        return put_32(output, found->kind == MEMORY_MANAGED);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        return put_32(output, (uint32_t)found->context->device);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        return put_32(output, found->kind == MEMORY_DEVICE);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        return put_64(output, found->span.start);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        return put_64(output, found->span.size);
    case CU_POINTER_ATTRIBUTE_MAPPED:
        return put_32(output, 1);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
        return put_64(output, CU_MEM_HANDLE_TYPE_NONE);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        return put_64(output, (uintptr_t)found->pool);
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

// In a list, an unknown address is no error.
static CUresult describe_unknown(void *output, CUpointer_attribute which, CUdeviceptr address)
{
    switch (which) {
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        return put_32(output, (uint32_t)CU_DEVICE_INVALID);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
        return put_64(output, address);
    case CU_POINTER_ATTRIBUTE_CONTEXT:
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        return put_64(output, 0);
    default:
        return put_32(output, 0);
    }
}

CUresult cuPointerGetAttribute(void *output, CUpointer_attribute which, CUdeviceptr address)
{
    ENTER(NEED_INIT);
    const struct allocation *found = allocation_at(address);
    REQUIRE(found && output, INVALID_VALUE);
    REQUIRE(which != CU_POINTER_ATTRIBUTE_HOST_POINTER || found->kind >= MEMORY_MANAGED,
            INVALID_VALUE);
    return describe(output, which, address, found);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *which, void **outputs,
                                CUdeviceptr address)
{
    ENTER(NEED_INIT);
    const struct allocation *found = allocation_at(address);
    REQUIRE(count && which && outputs, INVALID_VALUE);
    for (unsigned i = 0; i < count; i++) {
        REQUIRE(outputs[i], INVALID_VALUE);
        TRY(found ? describe(outputs[i], which[i], address, found)
                  : describe_unknown(outputs[i], which[i], address));
    }
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute which, CUdeviceptr address)
{
    ENTER(NEED_INIT);
    struct allocation *found = allocation_at(address);
    REQUIRE(found && value && which == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, INVALID_VALUE);
    found->sync_memops = *(const unsigned *)value != 0;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *start, size_t *size, CUdeviceptr address)
{
    ENTER(NEED_CONTEXT);
    const struct allocation *found = allocation_at(address);
    REQUIRE(found, NOT_FOUND);
    if (start)
        *start = found->span.start;
    if (size)
        *size = found->span.size;
    return CUDA_SUCCESS;
}
