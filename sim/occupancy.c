// Occupancy, limited by threads and shared memory but not by registers.
#include "device.h"
#include "module.h"

#define WARP_THREADS 32

int function_occupancy(CUfunction function, int block_threads, size_t shared_bytes)
{
    int shared_limit =
        function_attribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    if (block_threads > MAX_BLOCK_THREADS || shared_bytes > (size_t)shared_limit)
        return 0;
    uint64_t by_threads = MAX_RESIDENT_THREADS / round_up((uint64_t)block_threads, WARP_THREADS);
    uint64_t by_memory =
        (MAX_SHARED_BYTES + RESERVED_SHARED_BYTES) / (shared_bytes + RESERVED_SHARED_BYTES);
    return (int)min_u64(MAX_RESIDENT_BLOCKS, min_u64(by_threads, by_memory));
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, CUfunction function,
                                                              int block_threads,
                                                              size_t shared_bytes, unsigned flags)
{
    ENTER(NEED_GOOD_CONTEXT);
    TRY(function_resolve(&function, call.context));
    REQUIRE(block_threads > 0, INVALID_VALUE);
    return ANSWER(blocks, function_occupancy(function, block_threads, shared_bytes));
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function,
                                                     int block_threads, size_t shared_bytes)
{
    return cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, block_threads,
                                                                shared_bytes, CU_OCCUPANCY_DEFAULT);
}

CUresult cuOccupancyAvailableDynamicSMemPerBlock(size_t *shared_bytes, CUfunction function,
                                                 int blocks, int block_threads)
{
    ENTER(NEED_GOOD_CONTEXT);
    TRY(function_resolve(&function, call.context));
    REQUIRE(block_threads > 0 && blocks > 0, INVALID_VALUE);
    REQUIRE(blocks <= function_occupancy(function, block_threads, 0), INVALID_VALUE);
    int limit = function_attribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    int share = (MAX_SHARED_BYTES + RESERVED_SHARED_BYTES) / blocks - RESERVED_SHARED_BYTES;
    return ANSWER(shared_bytes, min_u64(share, limit));
}

// Picks the largest block among those that keep the most threads resident.
CUresult cuOccupancyMaxPotentialBlockSizeWithFlags(int *grid, int *block, CUfunction function,
                                                   CUoccupancyB2DSize shared_for,
                                                   size_t shared_bytes, int limit, unsigned flags)
{
    ENTER(NEED_GOOD_CONTEXT);
    TRY(function_resolve(&function, call.context));
    REQUIRE(grid && block && limit >= 0, INVALID_VALUE);
    int most = function_attribute(function, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
    most = limit && limit < most ? limit : most;
    int best = *grid = *block = 0;
    for (int aligned = (int)round_up(most, WARP_THREADS); aligned; aligned -= WARP_THREADS) {
        int threads = (int)min_u64(aligned, most);
        int blocks =
            function_occupancy(function, threads, shared_for ? shared_for(threads) : shared_bytes);
        if (blocks * threads > best) {
            best = blocks * threads;
            *grid = blocks * MULTIPROCESSORS;
            *block = threads;
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveClusters(int *clusters, CUfunction function,
                                      const CUlaunchConfig *config)
{
    ENTER(NEED_GOOD_CONTEXT);
    TRY(function_resolve(&function, call.context));
    REQUIRE(config && (config->attrs || !config->numAttrs), INVALID_VALUE);
    int threads = (int)(config->blockDimX * config->blockDimY * config->blockDimZ);
    int blocks = 0;
    for (unsigned i = 0; i < config->numAttrs; i++) {
        const CUlaunchAttributeValue *value = &config->attrs[i].value;
        if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
            blocks = (int)(value->clusterDim.x * value->clusterDim.y * value->clusterDim.z);
    }
    REQUIRE(threads > 0, INVALID_VALUE);
    REQUIRE(blocks > 0, INVALID_CLUSTER_SIZE);
    return ANSWER(clusters, function_occupancy(function, threads, config->sharedMemBytes) *
                                MULTIPROCESSORS / blocks);
}

CUresult cuOccupancyMaxPotentialBlockSize(int *grid, int *block, CUfunction function,
                                          CUoccupancyB2DSize shared_for, size_t shared_bytes,
                                          int limit)
{
    return cuOccupancyMaxPotentialBlockSizeWithFlags(grid, block, function, shared_for,
                                                     shared_bytes, limit, CU_OCCUPANCY_DEFAULT);
}
