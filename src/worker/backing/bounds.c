// An allocation is mapped to the end of its last granule, and perhaps right beside the next. So the
// driver would let a copy or a fill run on past it, where natively it refuses.
#include "worker/backing/allocations.h"
#include "worker/backing/backing.h"

static bool overruns(uint64_t start, uint64_t size)
{
    const struct allocation *allocation = allocation_at(start);
    return allocation && size &&
           !span_covers((struct span){allocation->view.span.start, allocation->size},
                        (struct span){start, size});
}

// The client defers only what it knows to fit.
CUresult backing_check_bounds(CUdeviceptr to, CUdeviceptr from, uint64_t size)
{
    if (serving.is_deferred)
        return CUDA_SUCCESS;
    blocks_lock();
    bool is_wrong = overruns(to, size) || overruns(from, size);
    blocks_unlock();
    return is_wrong ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult backing_check_rows(CUdeviceptr start, uint64_t width, uint64_t height, uint64_t pitch)
{
    uint64_t before_last = min_u64(mul_sat(sub_sat(height, 1), pitch), UINT64_MAX - width);
    return backing_check_bounds(start, 0, width && height ? before_last + width : 0);
}

CUresult backing_check_box(const CUDA_MEMCPY3D_PEER *given)
{
    if (!given)
        return CUDA_SUCCESS;
    CUDA_MEMCPY3D_PEER box = *given;
    if (box.srcMemoryType == CU_MEMORYTYPE_DEVICE)
        box.srcMemoryType = CU_MEMORYTYPE_UNIFIED;
    if (box.dstMemoryType == CU_MEMORYTYPE_DEVICE)
        box.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
    CUresult result = CUDA_SUCCESS;
    for (int source = 0; !result && source < 2; source++) {
        struct rows rows = rows_of(&box, source);
        if (rows.base && rows.size)
            result = backing_check_bounds(rows.base, 0, rows.first - rows.base + rows.size);
    }
    return result;
}

CUresult backing_check_copies(const CUdeviceptr *to, const CUdeviceptr *from, const size_t *sizes,
                              size_t count)
{
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; !result && to && from && sizes && i < count; i++)
        result = backing_check_bounds(to[i], from[i], sizes[i]);
    return result;
}

// The extent counts in bytes, or else in an array's elements, which are no smaller.
static CUresult check_operand(const CUmemcpy3DOperand *operand, CUextent3D extent)
{
    if (operand->type != CU_MEMCPY_OPERAND_TYPE_POINTER || !extent.depth || !extent.height)
        return CUDA_SUCCESS;
    uint64_t layers = mul_sat(extent.depth - 1, operand->op.ptr.layerHeight ?: extent.height);
    return backing_check_rows(operand->op.ptr.ptr, extent.width,
                              min_u64(layers, UINT64_MAX - extent.height) + extent.height,
                              operand->op.ptr.rowLength ?: extent.width);
}

CUresult backing_check_boxes(const CUDA_MEMCPY3D_BATCH_OP *copies, size_t count)
{
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; !result && copies && i < count; i++)
        result = check_operand(&copies[i].src, copies[i].extent)
                     ?: check_operand(&copies[i].dst, copies[i].extent);
    return result;
}

CUresult backing_check_fill(const CUDA_MEMSET_NODE_PARAMS *fill)
{
    return fill ? backing_check_rows(fill->dst, mul_sat(fill->width, fill->elementSize),
                                     fill->height, fill->pitch)
                : CUDA_SUCCESS;
}

CUresult backing_check_node(const CUgraphNodeParams *node)
{
    if (node && node->type == CU_GRAPH_NODE_TYPE_MEMCPY)
        return backing_check_box(&(CUDA_MEMCPY3D_PEER){COPY_3D_FIELDS(&node->memcpy.copyParams)});
    if (node && node->type == CU_GRAPH_NODE_TYPE_MEMSET)
        return backing_check_rows(node->memset.dst,
                                  mul_sat(node->memset.width, node->memset.elementSize),
                                  node->memset.height, node->memset.pitch);
    return CUDA_SUCCESS;
}
