// The layer that makes large device memory out of pieces, so that it can leave the GPU and come
// back to the same addresses. These are the hooks that backing.rules names.
#pragma once
#include "protocol/shapes.h"
#include "worker/backing/gpus.h"

#define CURRENT_DEVICE (-1)

struct backing_call {
    char unused;
};

void backing_start(void);

// For a call that ran out of memory: whether there is more room now.
bool backing_retries(CUdevice device, unsigned attempt);

#define RETRY(result, call, device)                                                                \
    for (unsigned attempt = 0;                                                                     \
         ((result) = (call)) == CUDA_ERROR_OUT_OF_MEMORY && backing_retries(device, attempt);)     \
    attempt++

CUresult backing_expect_context(struct backing_call *call, CUdevice device);
CUresult backing_expect_primary(struct backing_call *call, CUdevice device);
CUresult backing_expect_memory(uint64_t size);
void backing_add_device(CUdevice device);
void backing_add_peer(CUcontext owner);
CUresult backing_expect_capture(struct backing_call *call);
CUresult backing_settle_capture(struct backing_call *call, CUresult result);

// Each refuses what would run past the end of an allocation.
CUresult backing_check_bounds(CUdeviceptr to, CUdeviceptr from, uint64_t size);
CUresult backing_check_rows(CUdeviceptr start, uint64_t width, uint64_t height, uint64_t pitch);
CUresult backing_check_box(const CUDA_MEMCPY3D_PEER *given);
CUresult backing_check_boxes(const CUDA_MEMCPY3D_BATCH_OP *copies, size_t count);
CUresult backing_check_copies(const CUdeviceptr *to, const CUdeviceptr *from, const size_t *sizes,
                              size_t count);
CUresult backing_check_fill(const CUDA_MEMSET_NODE_PARAMS *fill);
CUresult backing_check_node(const CUgraphNodeParams *node);

// pools.c
void backing_add_pool(CUmemoryPool pool, const CUmemPoolProps *properties);
void backing_drop_pool(CUmemoryPool pool);
void backing_trim_pool(CUmemoryPool pool, size_t kept);
void backing_set_in_pool(CUmemoryPool pool, CUmemPool_attribute attribute, const void *value);
void backing_add_to_pool(CUmemoryPool pool, CUmemPool_attribute attribute, void *value);
void backing_trim_pools(void);

// virtual_memory.c
CUresult backing_check_unused(CUdeviceptr start, size_t size);
CUresult backing_check_foreign(CUdeviceptr start, size_t size);
void backing_share(CUdeviceptr start, size_t size);
