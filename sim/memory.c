// Device and managed memory.
#include "allocation.h"
#include "capture.h"
#include "device.h"
#include "ledger.h"
#include "stream.h"

#define PITCH_ALIGNMENT 512

static CUresult allocate(CUdeviceptr *address, enum memory_kind kind, size_t size,
                         CUcontext context)
{
    struct allocation *allocation;
    REQUIRE(address, INVALID_VALUE);
    TRY(capture_forbid_unsafe_call());
    TRY(allocation_create(&allocation, kind, size, context, context));
    return ANSWER(address, allocation->span.start);
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size)
{
    ENTER(NEED_GOOD_CONTEXT);
    return allocate(address, MEMORY_DEVICE, size, call.context);
}

CUresult cuMemAllocPitch_v2(CUdeviceptr *address, size_t *pitch, size_t width, size_t height,
                            unsigned element_size)
{
    ENTER(NEED_GOOD_CONTEXT);
    REQUIRE(pitch && (element_size == 4 || element_size == 8 || element_size == 16), INVALID_VALUE);
    size_t row = round_up(width, PITCH_ALIGNMENT);
    TRY(allocate(address, MEMORY_DEVICE, mul_sat(row, height), call.context));
    return ANSWER(pitch, row);
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t size, unsigned flags)
{
    ENTER(NEED_GOOD_CONTEXT);
    REQUIRE(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST, INVALID_VALUE);
    return allocate(address, MEMORY_MANAGED, size, call.context);
}

CUresult cuMemFree_v2(CUdeviceptr address)
{
    ENTER(NEED_GOOD_CONTEXT);
    if (!address)
        return CUDA_SUCCESS;
    struct allocation *found = allocation_at(address);
    REQUIRE(found && found->span.start == address, INVALID_VALUE);
    REQUIRE(found->kind == MEMORY_DEVICE || found->kind == MEMORY_POOLED ||
                found->kind == MEMORY_MANAGED,
            INVALID_VALUE);
    return allocation_free(found);
}

CUresult cuMemGetInfo_v2(size_t *available, size_t *total)
{
    ENTER(NEED_GOOD_CONTEXT);
    if (available)
        *available = sim_device_bytes() - ledger_in_use(device_physical(call.context->device));
    if (total)
        *total = sim_device_bytes();
    return CUDA_SUCCESS;
}

// Managed memory never moves here, so hints are only checked.
static CUresult check_managed(CUdeviceptr address, size_t size)
{
    const struct allocation *found = allocation_holding(address, size);
    return found && found->kind == MEMORY_MANAGED ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAdvise_v2(CUdeviceptr address, size_t size, CUmem_advise advice, CUmemLocation where)
{
    ENTER(NEED_GOOD_CONTEXT);
    return check_managed(address, size);
}

CUresult cuMemPrefetchAsync_v2(CUdeviceptr address, size_t size, CUmemLocation where,
                               unsigned flags, CUstream stream)
{
    ENTER(NEED_GOOD_CONTEXT);
    TRY(check_managed(address, size));
    return stream_give(&call, stream, work_new(NULL, CU_GRAPH_NODE_TYPE_EMPTY, 0));
}

CUresult cuStreamAttachMemAsync(CUstream stream, CUdeviceptr address, size_t size, unsigned flags)
{
    ENTER(NEED_GOOD_CONTEXT);
    TRY(check_managed(address, size));
    return stream_give(&call, stream, work_new(NULL, CU_GRAPH_NODE_TYPE_EMPTY, 0));
}
