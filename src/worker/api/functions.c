#include "worker/backing/waits.h"
#include "worker/core/driver.h"

CUresult worker_cvDescribeFunction(CUfunction function, int is_kernel, struct function_facts *facts,
                                   struct parameter_place *places, size_t capacity)
{
    return facts && places ? describe_function(function, is_kernel, facts, places, capacity)
                           : CUDA_ERROR_INVALID_VALUE;
}

// The driver may wait for the context's work before it loads code, and that work may be waiting for
// the program.
CUresult worker_cvLoadIfIdle(CUkernel kernel, CUkernel *loaded)
{
    if (!loaded)
        return CUDA_ERROR_INVALID_VALUE;
    *loaded = kernel;
    return await_context_briefly() ? driver->cuKernelGetFunction(&(CUfunction){0}, kernel)
                                   : CUDA_ERROR_NOT_READY;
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
