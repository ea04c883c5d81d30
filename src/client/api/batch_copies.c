// Batched copies. A batch with memory that the worker does not have at the same address is sent one
// copy at a time, which is one of the orders that a batch allows.
#include "client/api/box_copies.h"
#include "client/api/copies.h"
#include "client/rpc/call.h"
#include "client/rpc/waits.h"
#include "client/state/streams.h"

static bool needs_own_copy(uint64_t address)
{
    struct allocation found;
    return allocation_describe(address, &found)
               ? kind_is_host(found.kind) &&
                     (connection.remote || found.copy_start != found.span.start)
               : is_pageable(address);
}

static bool is_valid_order(CUmemcpySrcAccessOrder order)
{
    return order >= CU_MEMCPY_SRC_ACCESS_ORDER_STREAM && order <= CU_MEMCPY_SRC_ACCESS_ORDER_ANY;
}

// Pageable memory is read during the call, so a source that is to be read in stream order waits for
// the stream; and any other that is to be read during the call waits for its copy.
static CUresult honour_order(CUmemcpySrcAccessOrder order, uint64_t source, bool copied,
                             CUstream stream)
{
    bool waits = copied
                     ? order == CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL && !is_pageable(source)
                     : order == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM && is_pageable(source);
    return waits ? stream_await(stream, NEWS_OF_WAIT) : CUDA_SUCCESS;
}

static CUresult copy_in_order(CUdeviceptr to, CUdeviceptr from, size_t size,
                              CUmemcpySrcAccessOrder order, CUstream stream)
{
    CUresult result =
        is_valid_order(order) ? honour_order(order, from, false, stream) : CUDA_ERROR_INVALID_VALUE;
    if (!result)
        result = client_cuMemcpyAsync(to, from, size, stream);
    return result ? result : honour_order(order, from, true, stream);
}

static CUresult check_stream(CUstream stream)
{
    if (stream_is_legacy(stream))
        return CUDA_ERROR_INVALID_VALUE;
    return stream_is_capturing(stream) ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS;
}

struct linear_batch {
    const CUdeviceptr *to;
    const CUdeviceptr *from;
    const size_t *sizes;
    size_t count;
    const CUmemcpyAttributes *attributes;
    const size_t *first_uses;
    size_t attribute_count;
};

static bool needs_splitting(const struct linear_batch *batch)
{
    if (!connection_started() || !batch->to || !batch->from || !batch->sizes)
        return false;
    for (size_t i = 0; i < batch->count; i++)
        if (needs_own_copy(batch->to[i]) || needs_own_copy(batch->from[i]))
            return true;
    return false;
}

static CUresult copy_each(const struct linear_batch *batch, size_t *failed, CUstream stream)
{
    *failed = SIZE_MAX;
    if (!batch->attributes || !batch->first_uses || !batch->attribute_count ||
        batch->attribute_count > batch->count || batch->first_uses[0])
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = check_stream(stream);
    for (size_t i = 0, at = 0; !result && i < batch->count; i++) {
        at += at + 1 < batch->attribute_count && batch->first_uses[at + 1] <= i;
        result = copy_in_order(batch->to[i], batch->from[i], batch->sizes[i],
                               batch->attributes[at].srcAccessOrder, stream);
        if (result)
            *failed = i;
    }
    return result;
}

// The other attributes are hints.
CUresult client_cuMemcpyWithAttributesAsync(CUdeviceptr to, CUdeviceptr from, size_t size,
                                            CUmemcpyAttributes *attributes, CUstream stream)
{
    if (!connection_started())
        return CUDA_ERROR_NOT_INITIALIZED;
    return attributes ? copy_in_order(to, from, size, attributes->srcAccessOrder, stream)
                      : CUDA_ERROR_INVALID_VALUE;
}

CUresult client_cuMemcpyBatchAsync(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count,
                                   CUmemcpyAttributes *attributes, size_t *first_uses,
                                   size_t attribute_count, size_t *failed, CUstream stream)
{
    struct linear_batch batch = {to, from, sizes, count, attributes, first_uses, attribute_count};
    return needs_splitting(&batch)
               ? copy_each(&batch, failed ? failed : &(size_t){0}, stream)
               : rpc_cuMemcpyBatchAsync(to, from, sizes, count, attributes, first_uses,
                                        attribute_count, failed, stream);
}

CUresult client_cuMemcpyBatchAsync_v2(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes,
                                      size_t count, CUmemcpyAttributes *attributes,
                                      size_t *first_uses, size_t attribute_count, CUstream stream)
{
    struct linear_batch batch = {to, from, sizes, count, attributes, first_uses, attribute_count};
    return needs_splitting(&batch) ? copy_each(&batch, &(size_t){0}, stream)
                                   : rpc_cuMemcpyBatchAsync_v2(to, from, sizes, count, attributes,
                                                               first_uses, attribute_count, stream);
}

static uint64_t address_of(const CUmemcpy3DOperand *operand)
{
    return operand->type == CU_MEMCPY_OPERAND_TYPE_POINTER ? operand->op.ptr.ptr : 0;
}

// A batch counts in elements: an array's if there is one, else bytes.
static CUresult element_size(const CUDA_MEMCPY3D_BATCH_OP *copy, size_t *size)
{
    const CUmemcpy3DOperand *array = address_of(&copy->src) ? &copy->dst : &copy->src;
    *size = 1;
    if (array->type != CU_MEMCPY_OPERAND_TYPE_ARRAY)
        return CUDA_SUCCESS;
    CUDA_ARRAY3D_DESCRIPTOR facts;
    CUresult result = rpc_cuArray3DGetDescriptor_v2(&facts, array->op.array.array);
    if (result)
        return result;
    switch (facts.Format) {
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8:
        *size = facts.NumChannels;
        return CUDA_SUCCESS;
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF:
        *size = sizeof(uint16_t) * facts.NumChannels;
        return CUDA_SUCCESS;
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT:
        *size = sizeof(uint32_t) * facts.NumChannels;
        return CUDA_SUCCESS;
    default:
        return REFUSE("a batched copy between unpinned memory and an array of a packed format",
                      "use pinned memory or cuMemcpy3DAsync");
    }
}

// Describes the operand in the source's fields.
static CUDA_MEMCPY3D_PEER side_of(const CUmemcpy3DOperand *operand, CUextent3D extent,
                                  size_t element)
{
    if (operand->type == CU_MEMCPY_OPERAND_TYPE_ARRAY)
        return (CUDA_MEMCPY3D_PEER){.srcMemoryType = CU_MEMORYTYPE_ARRAY,
                                    .srcArray = operand->op.array.array,
                                    .srcXInBytes = operand->op.array.offset.x * element,
                                    .srcY = operand->op.array.offset.y,
                                    .srcZ = operand->op.array.offset.z};
    size_t row = operand->op.ptr.rowLength;
    size_t layer = operand->op.ptr.layerHeight;
    return (CUDA_MEMCPY3D_PEER){.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                                .srcDevice = address_of(operand),
                                .srcPitch = (row ? row : extent.width) * element,
                                .srcHeight = layer ? layer : extent.height};
}

static CUresult copy_one_box(const CUDA_MEMCPY3D_BATCH_OP *copy, CUstream stream)
{
    size_t element;
    CUresult result = is_valid_order(copy->srcAccessOrder) ? element_size(copy, &element)
                                                           : CUDA_ERROR_INVALID_VALUE;
    if (result)
        return result;
    CUDA_MEMCPY3D_PEER box = side_of(&copy->src, copy->extent, element);
    CUDA_MEMCPY3D_PEER to = side_of(&copy->dst, copy->extent, element);
    box.dstMemoryType = to.srcMemoryType;
    box.dstArray = to.srcArray;
    box.dstDevice = to.srcDevice;
    box.dstXInBytes = to.srcXInBytes;
    box.dstY = to.srcY;
    box.dstZ = to.srcZ;
    box.dstPitch = to.srcPitch;
    box.dstHeight = to.srcHeight;
    box.WidthInBytes = copy->extent.width * element;
    box.Height = copy->extent.height;
    box.Depth = copy->extent.depth;
    result = honour_order(copy->srcAccessOrder, box.srcDevice, false, stream);
    if (!result)
        result = copy_box((struct box_copy){COPY_3D, true, box}, stream);
    return result ? result : honour_order(copy->srcAccessOrder, box.srcDevice, true, stream);
}

static bool boxes_need_splitting(const CUDA_MEMCPY3D_BATCH_OP *copies, size_t count)
{
    for (size_t i = 0; connection_started() && copies && i < count; i++)
        if (needs_own_copy(address_of(&copies[i].src)) ||
            needs_own_copy(address_of(&copies[i].dst)))
            return true;
    return false;
}

static CUresult copy_each_box(const CUDA_MEMCPY3D_BATCH_OP *copies, size_t count, size_t *failed,
                              unsigned long long flags, CUstream stream)
{
    *failed = SIZE_MAX;
    CUresult result = flags ? CUDA_ERROR_INVALID_VALUE : check_stream(stream);
    for (size_t i = 0; !result && i < count; i++)
        if ((result = copy_one_box(&copies[i], stream)))
            *failed = i;
    return result;
}

CUresult client_cuMemcpy3DBatchAsync(size_t count, CUDA_MEMCPY3D_BATCH_OP *copies, size_t *failed,
                                     unsigned long long flags, CUstream stream)
{
    return boxes_need_splitting(copies, count)
               ? copy_each_box(copies, count, failed ? failed : &(size_t){0}, flags, stream)
               : rpc_cuMemcpy3DBatchAsync(count, copies, failed, flags, stream);
}

CUresult client_cuMemcpy3DBatchAsync_v2(size_t count, CUDA_MEMCPY3D_BATCH_OP *copies,
                                        unsigned long long flags, CUstream stream)
{
    return boxes_need_splitting(copies, count)
               ? copy_each_box(copies, count, &(size_t){0}, flags, stream)
               : rpc_cuMemcpy3DBatchAsync_v2(count, copies, flags, stream);
}

CUresult client_cuMemcpy3DWithAttributesAsync(CUDA_MEMCPY3D_BATCH_OP *copy,
                                              unsigned long long flags, CUstream stream)
{
    if (!connection_started())
        return CUDA_ERROR_NOT_INITIALIZED;
    return copy && !flags ? copy_one_box(copy, stream) : CUDA_ERROR_INVALID_VALUE;
}
