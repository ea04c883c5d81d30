// Facts about the driver's types that both ends need in order to size what crosses.
#pragma once
#include <stdbool.h>

#include "protocol/private_calls.h"

#define TENSOR_RANK_LIMIT 5

#define FATBIN_WRAPPER_MAGIC 0x466243b1
#define IMAGE_PART_LIMIT 1024

// What nvcc registers with the runtime. Version 2 also lists the fatbins that were linked into
// `image`, ending in null.
struct fatbin_wrapper {
    int32_t magic;
    int32_t version;
    const void *image;
    const void **linked;
};

// The length of a tensor map's array that omits some dimensions. With a bad rank the driver refuses
// before it reads any.
static inline size_t tensor_rank(uint32_t rank, uint32_t omitted)
{
    return rank > omitted && rank <= TENSOR_RANK_LIMIT ? rank - omitted : 0;
}

// Zero if it is unknown, and so refused.
static inline size_t pool_attribute_size(CUmemPool_attribute attribute)
{
    if ((unsigned)attribute > CU_MEMPOOL_ATTR_LOCALITY_DOMAIN_ID)
        return 0;
    bool counts_bytes = (attribute >= CU_MEMPOOL_ATTR_RELEASE_THRESHOLD &&
                         attribute <= CU_MEMPOOL_ATTR_USED_MEM_HIGH) ||
                        attribute == CU_MEMPOOL_ATTR_MAX_POOL_SIZE;
    return counts_bytes ? sizeof(cuuint64_t) : sizeof(int);
}

// The length of the output of cuMemGetLocationInfo.
static inline size_t summary_count(size_t size, size_t granularity)
{
    return granularity && size ? (size - 1) / granularity + 1 : 0;
}

// The others hold pointers that no codec carries.
static inline bool node_type_crosses(CUgraphNodeType type)
{
    return (unsigned)type <= CU_GRAPH_NODE_TYPE_CONDITIONAL &&
           type != CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL && type != CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT;
}

// By an operator's setting, or when a display is attached.
static inline bool device_attribute_may_change(CUdevice_attribute attribute)
{
    return attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_MODE ||
           attribute == CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT;
}

static inline bool jit_option_is_log(CUjit_option option)
{
    return option == CU_JIT_INFO_LOG_BUFFER || option == CU_JIT_ERROR_LOG_BUFFER;
}

static inline bool jit_option_is_output(CUjit_option option)
{
    return option == CU_JIT_THREADS_PER_BLOCK || option == CU_JIT_WALL_TIME ||
           option == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES ||
           option == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES;
}

// These point to arrays of names or host addresses, which do not cross.
static inline bool jit_option_is_list(CUjit_option option)
{
    return option == CU_JIT_GLOBAL_SYMBOL_NAMES || option == CU_JIT_GLOBAL_SYMBOL_ADDRESSES ||
           option == CU_JIT_REFERENCED_KERNEL_NAMES || option == CU_JIT_REFERENCED_VARIABLE_NAMES;
}

// The room in the buffer that a log option names.
static inline size_t jit_log_capacity(CUjit_option log, unsigned count, const CUjit_option *options,
                                      void *const *values)
{
    CUjit_option size = log == CU_JIT_INFO_LOG_BUFFER ? CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES
                                                      : CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES;
    size_t capacity = 0;
    for (unsigned i = 0; i < count; i++)
        if (options[i] == size)
            capacity = (unsigned)(uintptr_t)values[i];
    return capacity;
}

// The fields that the three forms of a strided copy have in common, and those of the last two.
#define COPY_2D_FIELDS(source)                                                                     \
    .srcXInBytes = (source)->srcXInBytes, .srcY = (source)->srcY,                                  \
    .srcMemoryType = (source)->srcMemoryType, .srcHost = (source)->srcHost,                        \
    .srcDevice = (source)->srcDevice, .srcArray = (source)->srcArray,                              \
    .srcPitch = (source)->srcPitch, .dstXInBytes = (source)->dstXInBytes, .dstY = (source)->dstY,  \
    .dstMemoryType = (source)->dstMemoryType, .dstHost = (source)->dstHost,                        \
    .dstDevice = (source)->dstDevice, .dstArray = (source)->dstArray,                              \
    .dstPitch = (source)->dstPitch, .WidthInBytes = (source)->WidthInBytes,                        \
    .Height = (source)->Height
#define COPY_3D_FIELDS(source)                                                                     \
    COPY_2D_FIELDS(source), .srcZ = (source)->srcZ, .srcLOD = (source)->srcLOD,                    \
                            .srcHeight = (source)->srcHeight, .dstZ = (source)->dstZ,              \
                            .dstLOD = (source)->dstLOD, .dstHeight = (source)->dstHeight,          \
                            .Depth = (source)->Depth

#define BOX_2D(copy) ((copy) ? &(CUDA_MEMCPY3D_PEER){COPY_2D_FIELDS(copy), .Depth = 1} : NULL)
#define BOX_3D(copy) ((copy) ? &(CUDA_MEMCPY3D_PEER){COPY_3D_FIELDS(copy)} : NULL)

// One side of a box in linear memory.
struct rows {
    uint64_t base; // zero if the side is not given by a host or unified address
    uint64_t first;
    size_t pitch;
    size_t slice_pitch;
    size_t size; // from the first byte to the last
};

static inline struct rows rows_of(const CUDA_MEMCPY3D_PEER *box, bool source)
{
    CUmemorytype type = source ? box->srcMemoryType : box->dstMemoryType;
    size_t pitch = source ? box->srcPitch : box->dstPitch;
    size_t height = source ? box->srcHeight : box->dstHeight;
    struct rows rows = {.pitch = pitch ? pitch : box->WidthInBytes};
    rows.slice_pitch = rows.pitch * (height ? height : box->Height);
    if (type == CU_MEMORYTYPE_HOST)
        rows.base = (uintptr_t)(source ? box->srcHost : box->dstHost);
    else if (type == CU_MEMORYTYPE_UNIFIED)
        rows.base = source ? box->srcDevice : box->dstDevice;
    rows.first = rows.base + (source ? box->srcXInBytes : box->dstXInBytes) +
                 (source ? box->srcY : box->dstY) * rows.pitch +
                 (source ? box->srcZ : box->dstZ) * rows.slice_pitch;
    if (box->WidthInBytes && box->Height && box->Depth)
        rows.size = (box->Depth - 1) * rows.slice_pitch + (box->Height - 1) * rows.pitch +
                    box->WidthInBytes;
    return rows;
}

static inline bool edges_are_plain(const CUgraphEdgeData *edges, size_t count)
{
    for (size_t i = 0; edges && i < count; i++)
        if (memcmp(&edges[i], &(CUgraphEdgeData){0}, sizeof *edges) != 0)
            return false;
    return true;
}
