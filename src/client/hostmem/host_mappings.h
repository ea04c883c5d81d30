// Host memory from cuMemCreate. The driver would map it in the worker only, so it is the client's
// own: a memory file, and each mapping of it is pinned memory inside one of the driver's
// reservations. Everything here takes the locks that it needs.
#pragma once
#include "client/state/allocations.h"

static inline bool is_host_memory(CUmemGenericAllocationHandle handle)
{
    return handle - FIRST_PLACEHOLDER < TIB;
}

CUresult host_memory_create(CUmemGenericAllocationHandle *handle, size_t size, int numa_node,
                            bool is_exportable);
CUresult host_memory_release(CUmemGenericAllocationHandle handle);
CUresult host_memory_describe(CUmemAllocationProp *properties, CUmemGenericAllocationHandle handle);
CUresult host_memory_export(int *descriptor, CUmemGenericAllocationHandle handle);

// CUDA_ERROR_NOT_FOUND if the descriptor is not that of such memory.
CUresult host_memory_import(CUmemGenericAllocationHandle *handle, int descriptor);

// The span lies in that reservation.
CUresult host_mapping_add(struct span span, uint64_t reservation, uint64_t offset,
                          CUmemGenericAllocationHandle handle);

bool has_host_mapping(struct span span);

// These need a span that consists of such mappings, or an address in one.
CUresult host_mappings_remove(struct span span);
CUresult host_mappings_set_access(struct span span, const CUmemAccessDesc *grants, size_t count);
CUresult host_mapping_get_access(unsigned long long *flags, const CUmemLocation *location,
                                 uint64_t address);
CUresult host_mapping_retain(CUmemGenericAllocationHandle *handle, uint64_t address);
