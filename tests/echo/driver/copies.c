// Culvert may move and repack host memory, so a host side is noted by its contents alone.
#include "driver/codecs.h"
#include "echo_driver.h"

#define BASE_OF(copy, end)                                                                         \
    ((copy)->end##MemoryType == CU_MEMORYTYPE_HOST    ? (uintptr_t)(copy)->end##Host               \
     : (copy)->end##MemoryType == CU_MEMORYTYPE_ARRAY ? (uintptr_t)(copy)->end##Array              \
                                                      : (copy)->end##Device)
#define SIDE_OF(copy, end, z, height)                                                              \
    ((struct side){(copy)->end##MemoryType, BASE_OF(copy, end), (copy)->end##XInBytes,             \
                   (copy)->end##Y, z, (copy)->end##Pitch, height})

static void see_side(struct side side, CUextent3D extent, bool is_source)
{
    NOTE(side.type);
    if (side.type == CU_MEMORYTYPE_ARRAY || is_on_device(side.base)) {
        const uint64_t place[] = {side.base, side.x, side.y, side.z, side.pitch, side.height};
        NOTE(place);
        return;
    }
    for (size_t z = 0; call_is_watched() && z < extent.depth; z++) {
        for (size_t y = 0; y < extent.height; y++) {
            char *row =
                (char *)side.base + ((side.z + z) * side.height + side.y + y) * side.pitch + side.x;
            if (is_source) {
                note_bytes("row", row, extent.width);
            } else {
                NOTE(y); // so that each row gets its own answer
                answer("row", row, extent.width);
            }
        }
    }
}

static void see_sides(struct side from, struct side to, CUextent3D extent)
{
    NOTE(extent);
    see_side(from, extent, true);
    see_side(to, extent, false);
}

void see_rectangle(const CUDA_MEMCPY2D *copy)
{
    if (copy)
        see_sides(SIDE_OF(copy, src, 0, 0), SIDE_OF(copy, dst, 0, 0),
                  (CUextent3D){copy->WidthInBytes, copy->Height, 1});
}

void see_box(const CUDA_MEMCPY3D *copy)
{
    if (!copy)
        return;
    NOTE(copy->srcLOD);
    NOTE(copy->dstLOD);
    see_sides(SIDE_OF(copy, src, copy->srcZ, copy->srcHeight),
              SIDE_OF(copy, dst, copy->dstZ, copy->dstHeight),
              (CUextent3D){copy->WidthInBytes, copy->Height, copy->Depth});
}

void see_peer_box(const CUDA_MEMCPY3D_PEER *copy)
{
    if (!copy)
        return;
    NOTE(copy->srcContext);
    NOTE(copy->dstContext);
    see_sides(SIDE_OF(copy, src, copy->srcZ, copy->srcHeight),
              SIDE_OF(copy, dst, copy->dstZ, copy->dstHeight),
              (CUextent3D){copy->WidthInBytes, copy->Height, copy->Depth});
}

static CUresult copy_any(const char *name, CUdeviceptr to, CUdeviceptr from, size_t size,
                         CUstream stream)
{
    call_begin(name);
    NOTE(stream);
    see_sides((struct side){CU_MEMORYTYPE_UNIFIED, .base = from},
              (struct side){CU_MEMORYTYPE_UNIFIED, .base = to}, (CUextent3D){size, 1, 1});
    return call_end();
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size)
{
    return copy_any("cuMemcpy", to, from, size, NULL);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
    return copy_any("cuMemcpyAsync", to, from, size, stream);
}

// Culvert splits a batch that has host memory. A caller that watches for the single copies gets
// them from here too, so that the two can be compared.
static CUresult copy_each(const CUdeviceptr *to, const CUdeviceptr *from, const size_t *sizes,
                          size_t count, size_t *failed, CUstream stream)
{
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; !result && i < count; i++)
        if ((result = cuMemcpyAsync(to[i], from[i], sizes[i], stream)) && failed)
            *failed = i;
    return result;
}

CUresult cuMemcpyBatchAsync(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count,
                            CUmemcpyAttributes *attributes, size_t *first_uses,
                            size_t attribute_count, size_t *failed, CUstream stream)
{
    return script_watches("cuMemcpyAsync")
               ? copy_each(to, from, sizes, count, failed, stream)
               : echo_cuMemcpyBatchAsync(to, from, sizes, count, attributes, first_uses,
                                         attribute_count, failed, stream);
}

CUresult cuMemcpyBatchAsync_v2(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count,
                               CUmemcpyAttributes *attributes, size_t *first_uses,
                               size_t attribute_count, CUstream stream)
{
    return script_watches("cuMemcpyAsync")
               ? copy_each(to, from, sizes, count, NULL, stream)
               : echo_cuMemcpyBatchAsync_v2(to, from, sizes, count, attributes, first_uses,
                                            attribute_count, stream);
}

// Every array has elements of two floats.
#define ELEMENT_BYTES (2 * sizeof(float))

CUresult cuArray3DGetDescriptor_v2(CUDA_ARRAY3D_DESCRIPTOR *descriptor, CUarray array)
{
    CUresult result = echo_cuArray3DGetDescriptor_v2(descriptor, array);
    if (!result && descriptor) {
        descriptor->Format = CU_AD_FORMAT_FLOAT;
        descriptor->NumChannels = 2;
    }
    return result;
}

static struct side side_of(const CUmemcpy3DOperand *operand, CUextent3D extent, size_t element)
{
    CUoffset3D at = operand->op.array.offset;
    if (operand->type == CU_MEMCPY_OPERAND_TYPE_ARRAY)
        return (struct side){CU_MEMORYTYPE_ARRAY, (uintptr_t)operand->op.array.array,
                             .x = at.x * element, .y = at.y, .z = at.z};
    return (struct side){CU_MEMORYTYPE_UNIFIED, operand->op.ptr.ptr,
                         .pitch = max_u64(operand->op.ptr.rowLength, extent.width) * element,
                         .height = max_u64(operand->op.ptr.layerHeight, extent.height)};
}

static CUresult copy_one_box(const CUDA_MEMCPY3D_BATCH_OP *operation, CUstream hStream)
{
    bool has_array = operation->src.type == CU_MEMCPY_OPERAND_TYPE_ARRAY ||
                     operation->dst.type == CU_MEMCPY_OPERAND_TYPE_ARRAY;
    size_t element = has_array ? ELEMENT_BYTES : 1;
    CUextent3D extent = operation->extent;
    const CUDA_MEMCPY3D *copy = &(CUDA_MEMCPY3D){0};
    call_begin("cuMemcpy3DAsync_v2");
    NOTE(hStream);
    NOTE(copy->srcLOD);
    NOTE(copy->dstLOD);
    see_sides(side_of(&operation->src, extent, element), side_of(&operation->dst, extent, element),
              (CUextent3D){extent.width * element, extent.height, extent.depth});
    return call_end();
}

static CUresult copy_each_box(const CUDA_MEMCPY3D_BATCH_OP *operations, size_t count,
                              size_t *failed, CUstream stream)
{
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; !result && i < count; i++)
        if ((result = copy_one_box(&operations[i], stream)) && failed)
            *failed = i;
    return result;
}

CUresult cuMemcpy3DBatchAsync(size_t count, CUDA_MEMCPY3D_BATCH_OP *operations, size_t *failed,
                              unsigned long long flags, CUstream stream)
{
    return script_watches("cuMemcpy3DAsync_v2")
               ? copy_each_box(operations, count, failed, stream)
               : echo_cuMemcpy3DBatchAsync(count, operations, failed, flags, stream);
}

CUresult cuMemcpy3DBatchAsync_v2(size_t count, CUDA_MEMCPY3D_BATCH_OP *operations,
                                 unsigned long long flags, CUstream stream)
{
    return script_watches("cuMemcpy3DAsync_v2")
               ? copy_each_box(operations, count, NULL, stream)
               : echo_cuMemcpy3DBatchAsync_v2(count, operations, flags, stream);
}
