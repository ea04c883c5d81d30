// The policy that charges the tenant's ledger, and refuses past a quota.
//
// The ledger holds NVML's figure for this process, read after each call that may have changed it.
// Without a limit, or where NVML does not show this process, it holds the sum of predictions.
#pragma once
#include "worker/policy/quota/host.h"

// The NVML beside the driver, which is worth loading early only if a limit is in force; else null.
const char *quota_locate_nvml(const char *driver_path);

void quota_start(void);

// Call it when the client has come: what a warm worker holds is nobody's until then.
void quota_open_slot(void);

// The rest are the hooks that policies.rules names. A call that may take or free GPU memory is a
// *change*. Its first hook sets aside the least that it will take; the second judges what it took,
// and destroys what does not fit.
struct quota_call {
    bool is_open;
    bool probes; // by cuMemGetInfo
    uint64_t promised;
    size_t free_before;
    uint64_t key;  // a first launch, or a pool
    size_t before; // the value of a context's limit
};

#define MADE(kind, output) HANDLE(HANDLE_##kind, (output) && !outcome ? *(output) : 0)
#define BYTES_2D(shape)                                                                            \
    ((shape)                                                                                       \
         ? quota_array_bytes(&(CUDA_ARRAY3D_DESCRIPTOR){(shape)->Width, (shape)->Height, 0,        \
                                                        (shape)->Format, (shape)->NumChannels, 0}, \
                             1)                                                                    \
         : 0)
#define BYTES_3D(shape, levels)                                                                    \
    ((shape) ? quota_array_bytes(&(CUDA_ARRAY3D_DESCRIPTOR){(shape)->Width, (shape)->Height,       \
                                                            (shape)->Depth, (shape)->Format,       \
                                                            (shape)->NumChannels, (shape)->Flags}, \
                                 levels)                                                           \
             : 0)

// ledger.c
CUresult quota_begin(struct quota_call *call, uint64_t size);
CUresult quota_end(struct quota_call *call, CUresult result);
CUresult quota_settle(CUresult result);

// memory.c
uint64_t quota_array_bytes(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels);
CUresult quota_admit(struct quota_call *call, CUresult result, struct handle made, uint64_t size);
CUresult quota_begin_physical(struct quota_call *call, size_t size,
                              const CUmemAllocationProp *wanted);
CUresult quota_pin(struct quota_call *call, void *start, size_t size);
CUresult quota_settle_pin(struct quota_call *call, CUresult result, void *start);
CUresult quota_show_sizes(CUresult result, size_t *total, size_t *available);
CUresult quota_show_sizes_32(CUresult result, unsigned *total, unsigned *available);

// contexts.c
CUresult quota_begin_context(struct quota_call *call, CUdevice if_not_primary_of);
CUresult quota_admit_context(struct quota_call *call, CUresult result, struct handle made,
                             CUdevice device);
CUresult quota_end_context(struct quota_call *call, CUresult result);
CUresult quota_begin_limit(struct quota_call *call, CUlimit limit, size_t value);
CUresult quota_end_limit(struct quota_call *call, CUresult result, CUlimit limit, size_t value);

// code.c
CUresult quota_begin_code(struct quota_call *call);
CUresult quota_begin_library(struct quota_call *call);
CUresult quota_admit_code(struct quota_call *call, CUresult result, struct handle made);
CUresult quota_end_lazy_load(struct quota_call *call, CUresult result);
CUresult quota_begin_first_launch(struct quota_call *call, CUfunction function);
CUresult quota_end_first_launch(struct quota_call *call, CUresult result, CUfunction function);

// The client waits for the first launch of each function, so a deferred one takes nothing.
static inline CUresult quota_begin_launch(struct quota_call *call, CUfunction function)
{
    call->is_open = false;
    return serving.is_deferred ? CUDA_SUCCESS : quota_begin_first_launch(call, function);
}

static inline CUresult quota_end_launch(struct quota_call *call, CUresult result,
                                        CUfunction function)
{
    return call->is_open ? quota_end_first_launch(call, result, function) : result;
}

// pools.c
CUresult quota_begin_pooled(struct quota_call *call, size_t size, CUmemoryPool named,
                            CUstream stream);
CUresult quota_admit_pooled(struct quota_call *call, CUresult result, struct handle made,
                            size_t size, CUstream stream);
CUresult quota_lock_pools(struct quota_call *call);
CUresult quota_unlock_pools(struct quota_call *call, CUresult result);
CUresult quota_end_free(struct quota_call *call, CUresult result);
CUresult quota_read_pools(CUresult result, bool only_if_limited);

// graphs.c
CUresult quota_check_graph_memory(uint64_t size);
CUresult quota_check_node(const CUgraphNodeParams *node);
CUresult quota_begin_instantiation(struct quota_call *call);
CUresult quota_admit_instantiation(struct quota_call *call, CUresult result, struct handle made,
                                   CUDA_GRAPH_INSTANTIATE_PARAMS *parameters);
CUresult quota_upload(struct quota_call *call, CUgraphExec executable, CUstream stream);
CUresult quota_end_graph_launch(struct quota_call *call, CUresult result);
CUresult quota_read_graph_memory(CUresult result);
