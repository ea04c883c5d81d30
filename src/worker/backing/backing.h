// The layer that makes large device memory out of pieces, so that it can leave the GPU and come
// back to the same addresses. These are the hooks that backing.rules names.
#pragma once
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

void backing_add_device(CUdevice device);
void backing_add_peer(CUcontext owner);
CUresult backing_expect_capture(struct backing_call *call);
CUresult backing_settle_capture(struct backing_call *call, CUresult result);

// An allocation is mapped to the end of its last granule, so the driver would let these run on.
CUresult backing_check_bounds(CUdeviceptr to, CUdeviceptr from, uint64_t size);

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
