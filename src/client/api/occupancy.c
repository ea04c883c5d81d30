// The search for a block size, when shared memory comes from a function of the program's.
#include "client/api/functions.h"
#include "client/rpc/call.h"

struct device_limits {
    int threads_per_block;
    int threads_per_multiprocessor;
    int multiprocessors;
    int warp;
};

static CUresult read_limits(CUfunction function, struct device_limits *limits)
{
    CUdevice device;
    CUresult result = client_cuCtxGetDevice(&device);
    if (!result)
        result = function_attribute(function, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
                                    &limits->threads_per_block);
    if (!result)
        result =
            rpc_cuDeviceGetAttribute(&limits->threads_per_multiprocessor,
                                     CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, device);
    if (!result)
        result = rpc_cuDeviceGetAttribute(&limits->multiprocessors,
                                          CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
    return result ? result
                  : rpc_cuDeviceGetAttribute(&limits->warp, CU_DEVICE_ATTRIBUTE_WARP_SIZE, device);
}

// The largest block that keeps the most threads active, trying whole warps from the limit down.
CUresult client_cuOccupancyMaxPotentialBlockSizeWithFlags(int *grid, int *block,
                                                          CUfunction function,
                                                          CUoccupancyB2DSize shared_bytes_for,
                                                          size_t shared_bytes, int limit,
                                                          unsigned flags)
{
    if (!shared_bytes_for || !grid || !block || limit < 0 || !connection_started())
        return rpc_cuOccupancyMaxPotentialBlockSizeWithFlags(grid, block, function, NULL,
                                                             shared_bytes, limit, flags);
    struct device_limits device;
    CUresult result = read_limits(function, &device);
    if (result)
        return result;
    int best_size = 0;
    int best_blocks = 0;
    int size = limit && limit < device.threads_per_block ? limit : device.threads_per_block;
    for (; size > 0 && best_size * best_blocks < device.threads_per_multiprocessor;
         size = (size - 1) / device.warp * device.warp) {
        int blocks;
        result = rpc_cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
            &blocks, function, size, shared_bytes_for(size), flags);
        if (result)
            return result;
        if (size * blocks > best_size * best_blocks) {
            best_size = size;
            best_blocks = blocks;
        }
    }
    *grid = best_blocks * device.multiprocessors;
    *block = best_size;
    return CUDA_SUCCESS;
}

CUresult client_cuOccupancyMaxPotentialBlockSize(int *grid, int *block, CUfunction function,
                                                 CUoccupancyB2DSize shared_bytes_for,
                                                 size_t shared_bytes, int limit)
{
    return client_cuOccupancyMaxPotentialBlockSizeWithFlags(
        grid, block, function, shared_bytes_for, shared_bytes, limit, CU_OCCUPANCY_DEFAULT);
}
