// Copies between every pair of kinds of memory.
#include "caller/cases.h"
#include "caller/makers.h"

#define BATCH_LENGTH 4
#define ELEMENT_LIMIT 8

// The round says which end is pageable, if any. Between two that are, the driver has no part.
CUdeviceptr seed_copy_end(size_t size, unsigned end)
{
    return size && trial.round % 3 == end ? (uintptr_t)new_buffer("host", size) : seed_address();
}

CUdeviceptr *on_device(CUdeviceptr *addresses, size_t count)
{
    for (size_t i = 0; i < count; i++)
        addresses[i] = seed_address();
    return addresses;
}

CUDA_MEMCPY3D_BATCH_OP *boxes_on_device(CUDA_MEMCPY3D_BATCH_OP *copies, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        copies[i].src.type = CU_MEMCPY_OPERAND_TYPE_POINTER;
        copies[i].src.op.ptr.ptr = seed_address();
        copies[i].dst.type = CU_MEMCPY_OPERAND_TYPE_ARRAY;
    }
    return copies;
}

static CUextent3D seed_box_extent(bool is_flat)
{
    size_t width = 1 + seed_below(40);
    size_t height = 1 + seed_below(4);
    return (CUextent3D){width, height, is_flat ? 1 : 1 + seed_below(3)};
}

static struct side seed_side(unsigned kind, CUextent3D extent, bool is_flat)
{
    static const CUmemorytype types[] = {CU_MEMORYTYPE_DEVICE, CU_MEMORYTYPE_HOST,
                                         CU_MEMORYTYPE_ARRAY, CU_MEMORYTYPE_UNIFIED};
    struct side side = {.type = types[kind % COUNT_OF(types)], .base = seed_address()};
    uint64_t slack = seed_below(3) ? 4 : 1; // some have their rows packed already
    side.x = seed_below(slack);
    side.y = seed_below(slack);
    side.z = is_flat ? 0 : seed_below(slack);
    side.pitch = side.x + extent.width + seed_below(slack);
    side.height = side.y + extent.height + seed_below(slack);
    if (side.type == CU_MEMORYTYPE_HOST || side.type == CU_MEMORYTYPE_UNIFIED)
        side.base =
            (uintptr_t)new_buffer("rows", (side.z + extent.depth) * side.height * side.pitch);
    return side;
}

// The fields that the side's type does not use keep their seeded garbage.
#define SET_SIDE(copy, end, side)                                                                  \
    do {                                                                                           \
        (copy)->end##MemoryType = (side).type;                                                     \
        (copy)->end##XInBytes = (side).x;                                                          \
        (copy)->end##Y = (side).y;                                                                 \
        (copy)->end##Pitch = (side).pitch;                                                         \
        if ((side).type == CU_MEMORYTYPE_HOST)                                                     \
            (copy)->end##Host = (void *)(side).base;                                               \
        else if ((side).type != CU_MEMORYTYPE_ARRAY)                                               \
            (copy)->end##Device = (side).base;                                                     \
    } while (0)

CUDA_MEMCPY2D *make_rectangle(void)
{
    CUDA_MEMCPY2D *copy = NEW(CUDA_MEMCPY2D);
    CUextent3D extent = seed_box_extent(true);
    struct side from = seed_side(trial.round, extent, true);
    struct side to = seed_side(trial.round / 4, extent, true);
    SET_SIDE(copy, src, from);
    SET_SIDE(copy, dst, to);
    copy->WidthInBytes = extent.width;
    copy->Height = extent.height;
    return copy;
}

CUDA_MEMCPY3D_PEER *make_peer_box(void)
{
    CUDA_MEMCPY3D_PEER *copy = NEW(CUDA_MEMCPY3D_PEER);
    CUextent3D extent = seed_box_extent(false);
    struct side from = seed_side(trial.round, extent, false);
    struct side to = seed_side(trial.round / 4, extent, false);
    SET_SIDE(copy, src, from);
    SET_SIDE(copy, dst, to);
    copy->srcZ = from.z;
    copy->dstZ = to.z;
    copy->srcHeight = from.height;
    copy->dstHeight = to.height;
    copy->WidthInBytes = extent.width;
    copy->Height = extent.height;
    copy->Depth = extent.depth;
    return copy;
}

// The two differ only where one has contexts and the other reserved words.
CUDA_MEMCPY3D *make_box(void)
{
    _Static_assert(sizeof(CUDA_MEMCPY3D) == sizeof(CUDA_MEMCPY3D_PEER), "one layout");
    CUDA_MEMCPY3D *copy = (CUDA_MEMCPY3D *)make_peer_box();
    copy->reserved0 = copy->reserved1 = NULL;
    return copy;
}

static void try_linear_batch(CUresult result)
{
    trial_begin("batch", "cuMemcpyAsync", 0, result);
    CUdeviceptr to[BATCH_LENGTH];
    CUdeviceptr from[BATCH_LENGTH];
    size_t sizes[BATCH_LENGTH];
    for (trial.round = 0; trial.round < BATCH_LENGTH; trial.round++) {
        size_t size = sizes[trial.round] = 1 + seed_below(KIB);
        to[trial.round] = seed_copy_end(size, 0);
        from[trial.round] = seed_copy_end(size, 1);
    }
    CUmemcpyAttributes orders[] = {{.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM},
                                   {.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_ANY}};
    size_t first_uses[] = {0, 2};
    size_t *failed = result ? NEW(size_t) : NULL;
    CUstream stream = seed_pointer();
    TRY(cuMemcpyBatchAsync, to, from, sizes, BATCH_LENGTH, orders, first_uses, 2, failed, stream);
    TRY(cuMemcpyBatchAsync_v2_ptsz, to, from, sizes, BATCH_LENGTH, orders, first_uses, 2, NULL);
}

CASE(a_batch_with_pageable_memory_arrives_as_single_copies)
{
    try_linear_batch(CUDA_SUCCESS);
    try_linear_batch(CUDA_ERROR_INVALID_HANDLE);
}

static CUmemcpy3DOperand seed_operand(unsigned kind, CUextent3D extent)
{
    CUmemcpy3DOperand operand;
    SEED(operand);
    operand.type = kind % 3 == 2 ? CU_MEMCPY_OPERAND_TYPE_ARRAY : CU_MEMCPY_OPERAND_TYPE_POINTER;
    if (operand.type == CU_MEMCPY_OPERAND_TYPE_ARRAY)
        return operand;
    bool is_tight = seed_below(2);
    size_t row = extent.width + 3;
    size_t layer = extent.height + 2;
    operand.op.ptr.rowLength = is_tight ? 0 : row;
    operand.op.ptr.layerHeight = is_tight ? 0 : layer;
    operand.op.ptr.ptr =
        kind % 3 ? seed_address()
                 : (uintptr_t)new_buffer("rows", row * layer * extent.depth * ELEMENT_LIMIT);
    return operand;
}

static void try_box_batch(unsigned round, CUresult result)
{
    trial_begin("boxes", "cuMemcpy3DAsync_v2", round, result);
    CUDA_MEMCPY3D_BATCH_OP copies[2] = {0};
    for (unsigned i = 0; i < COUNT_OF(copies); i++) {
        copies[i].extent = seed_box_extent(false);
        copies[i].src = seed_operand(i ? round : 0, copies[i].extent);
        copies[i].dst = seed_operand(i ? round / 3 : 1, copies[i].extent);
        copies[i].srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM + round % 3;
    }
    size_t *failed = result ? NEW(size_t) : NULL;
    CUstream stream = seed_pointer();
    TRY(cuMemcpy3DBatchAsync, COUNT_OF(copies), copies, failed, 0, stream);
    TRY(cuMemcpy3DBatchAsync_v2_ptsz, COUNT_OF(copies), copies, 0, NULL);
}

CASE(a_batch_of_boxes_with_pageable_memory_arrives_as_single_boxes)
{
    for (unsigned round = 0; round < 9; round++)
        try_box_batch(round, CUDA_SUCCESS);
    try_box_batch(0, CUDA_ERROR_INVALID_HANDLE);
}

CLIENT_CASE(pageable_rows_must_fit_their_pitch_and_height)
{
    CUDA_MEMCPY3D copy = {.srcMemoryType = CU_MEMORYTYPE_HOST,
                          .srcHost = new_buffer("rows", KIB),
                          .srcPitch = 16,
                          .srcHeight = 4,
                          .dstMemoryType = CU_MEMORYTYPE_ARRAY,
                          .WidthInBytes = 16,
                          .Height = 4,
                          .Depth = 2};
    EXPECT(CUDA_SUCCESS, cuMemcpy3D_v2, &copy);
    copy.srcXInBytes = 1;
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuMemcpy3D_v2, &copy);
    copy.srcXInBytes = 0;
    copy.srcY = 1;
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuMemcpy3D_v2, &copy);
}

CLIENT_CASE(copies_with_attributes_become_plain_ones)
{
    CUdeviceptr to = seed_address(), from = seed_address();
    CUmemcpyAttributes attributes = {.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
    EXPECT(CUDA_SUCCESS, cuMemcpyWithAttributesAsync, to, from, 8, &attributes, NULL);
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuMemcpyWithAttributesAsync_ptsz, to, from, 8, NULL, NULL);
    CUDA_MEMCPY3D_BATCH_OP box = {.src = {CU_MEMCPY_OPERAND_TYPE_POINTER, .op.ptr.ptr = from},
                                  .dst = {CU_MEMCPY_OPERAND_TYPE_POINTER, .op.ptr.ptr = to},
                                  .extent = {8, 1, 1},
                                  .srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
    EXPECT(CUDA_SUCCESS, cuMemcpy3DWithAttributesAsync, &box, 0, NULL);
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuMemcpy3DWithAttributesAsync_ptsz, &box, 1, NULL);
}
