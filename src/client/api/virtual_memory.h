// What pools have in common with memory from cuMemCreate.
#pragma once
#include <stdbool.h>

#include "protocol/cuda_api.h"

CUresult check_handle_types(CUmemAllocationHandleType types);
CUresult check_descriptor_type(CUmemAllocationHandleType type, bool has_operand);

// In these two, either the memory or the pool is null.
CUresult export_descriptor(int *descriptor, CUmemAllocationHandleType type,
                           CUmemGenericAllocationHandle memory, CUmemoryPool pool,
                           unsigned long long flags);

// CUDA_ERROR_NOT_FOUND for one of the driver's own descriptors, if that can reach the worker.
CUresult import_ticket(CUmemGenericAllocationHandle *memory, CUmemoryPool *pool, void *descriptor,
                       unsigned long long flags);
