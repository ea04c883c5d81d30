// Pointer attributes, and the calls that cuda.h defines in terms of others.
#include <stdlib.h>

#include "driver/codecs.h"

static CUresult answer_attribute(void *output, CUpointer_attribute attribute, CUdeviceptr pointer)
{
    NOTE(attribute);
    NOTE(pointer);
    note_room("data", output);
    if (!output || call_result())
        return call_end();
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
        memcpy(output, &pointer, sizeof pointer);
        break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: // or the client would map it
        memset(output, 0, sizeof(int));
        break;
    default: // each width that the driver has
        answer("data", output, (size_t[]){1, sizeof(int), sizeof(void *)}[attribute % 3]);
    }
    return call_end();
}

CUresult cuPointerGetAttribute(void *output, CUpointer_attribute attribute, CUdeviceptr pointer)
{
    call_begin("cuPointerGetAttribute");
    return answer_attribute(output, attribute, pointer);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **outputs,
                                CUdeviceptr pointer)
{
    CUresult result = attributes && outputs ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    for (unsigned i = 0; !result && i < count; i++) {
        call_begin("cuPointerGetAttributes");
        result = answer_attribute(outputs[i], attributes[i], pointer);
    }
    return result;
}

CUresult cuMemRangeGetAttributes(void **outputs, size_t *sizes, CUmem_range_attribute *attributes,
                                 size_t count, CUdeviceptr start, size_t size)
{
    CUresult result = outputs && sizes && attributes ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    for (size_t i = 0; !result && i < count; i++)
        result = cuMemRangeGetAttribute(outputs[i], sizes[i], attributes[i], start, size);
    return result;
}

CUresult cuMemAdvise(CUdeviceptr start, size_t size, CUmem_advise advice, CUdevice device)
{
    return cuMemAdvise_v2(start, size, advice,
                          (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device});
}

CUresult cuMemPrefetchAsync(CUdeviceptr start, size_t size, CUdevice device, CUstream stream)
{
    return cuMemPrefetchAsync_v2(
        start, size, (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device}, 0, stream);
}

CUresult cuMemPrefetchBatchAsync(CUdeviceptr *starts, size_t *sizes, size_t count,
                                 CUmemLocation *locations, size_t *first_uses,
                                 size_t location_count, unsigned long long flags, CUstream stream)
{
    CUresult result =
        starts && sizes && locations && first_uses ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    for (size_t at = 0; !result && at < location_count; at++) {
        size_t end = at + 1 < location_count ? first_uses[at + 1] : count;
        for (size_t i = first_uses[at]; !result && i < end; i++)
            result = cuMemPrefetchAsync_v2(starts[i], sizes[i], locations[at], 0, stream);
    }
    return result;
}

CUresult cuMemDiscardAndPrefetchBatchAsync(CUdeviceptr *starts, size_t *sizes, size_t count,
                                           CUmemLocation *locations, size_t *first_uses,
                                           size_t location_count, unsigned long long flags,
                                           CUstream stream)
{
    return cuMemPrefetchBatchAsync(starts, sizes, count, locations, first_uses, location_count,
                                   flags, stream);
}

// The worker uses these two to wait for a context.
CUresult cuMemHostAlloc(void **memory, size_t size, unsigned flags)
{
    *memory = flags ? NULL : malloc(size);
    return *memory ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFreeHost(void *memory)
{
    free(memory);
    return CUDA_SUCCESS;
}
