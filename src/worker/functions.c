#include "worker/callbacks.h"
#include "worker/driver.h"

static CUresult parameter_of(CUfunction function, bool is_kernel, size_t index,
                             struct parameter_place *place)
{
    size_t offset = 0;
    size_t size = 0;
    CUresult result = is_kernel
                          ? driver->cuKernelGetParamInfo((CUkernel)function, index, &offset, &size)
                          : driver->cuFuncGetParamInfo(function, index, &offset, &size);
    *place = (struct parameter_place){(uint32_t)offset, (uint32_t)size};
    return result;
}

static CUresult describe(CUfunction function, bool is_kernel, struct function_facts *facts,
                         struct parameter_place *places, size_t capacity)
{
    const char *name = NULL;
    CUresult result = is_kernel ? driver->cuKernelGetName(&name, (CUkernel)function)
                                : driver->cuFuncGetName(&name, function);
    if (result)
        return result;
    *facts = (struct function_facts){.name_hash = name ? hash_bytes(0, name, strlen(name)) : 0};
    struct parameter_place place;
    while (!(result = parameter_of(function, is_kernel, facts->parameter_count, &place))) {
        if (facts->parameter_count < capacity)
            places[facts->parameter_count] = place;
        facts->parameter_count++;
    }
    return result == CUDA_ERROR_INVALID_VALUE ? CUDA_SUCCESS : result; // that marks the end
}

CUresult worker_cvDescribeFunction(CUfunction function, int is_kernel, struct function_facts *facts,
                                   struct parameter_place *places, size_t capacity)
{
    if (!facts || !places)
        return CUDA_ERROR_INVALID_VALUE;
    callbacks_skip_logs = true;
    CUresult result = describe(function, is_kernel, facts, places, capacity);
    callbacks_skip_logs = false;
    return result;
}

CUresult serve_cvSetAttribute(struct request *request)
{
    CUfunction function = (CUfunction)take_word(&request->in);
    CUdevice device = (CUdevice)take_word(&request->in);
    int attribute = (int)take_word(&request->in);
    int value = (int)take_word(&request->in);
    if (!request_is_whole(request))
        return CUDA_ERROR_INVALID_VALUE;
    if (attribute == ATTRIBUTE_CACHE_CONFIG)
        return device < 0 ? driver->cuFuncSetCacheConfig(function, value)
                          : driver->cuKernelSetCacheConfig((CUkernel)function, value, device);
    return device < 0 ? driver->cuFuncSetAttribute(function, attribute, value)
                      : driver->cuKernelSetAttribute(attribute, value, (CUkernel)function, device);
}

// The client does the search itself when it has a callback; its address means nothing here.
CUresult worker_cuOccupancyMaxPotentialBlockSizeWithFlags(int *grid, int *block,
                                                          CUfunction function,
                                                          CUoccupancyB2DSize callback,
                                                          size_t shared, int limit, unsigned flags)
{
    return callback ? CUDA_ERROR_INVALID_VALUE
                    : driver->cuOccupancyMaxPotentialBlockSizeWithFlags(grid, block, function, NULL,
                                                                        shared, limit, flags);
}
