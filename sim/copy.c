// Copies. Each call becomes the most general one, and holds its caller as long as the real one.
#include <stdlib.h>

#include "allocation.h"
#include "capture.h"
#include "stream.h"

enum timing {
    BLOCKING,
    ASYNCHRONOUS
};

static void copy_rows(struct box to, struct box from, struct extent extent)
{
    // A program may poll a word that a copy writes, and the hardware writes it whole.
    if (extent.width == sizeof(uint32_t) && extent.height * extent.depth == 1 &&
        (uintptr_t)to.start % sizeof(uint32_t) == 0) {
        uint32_t word;
        memcpy(&word, from.start, sizeof word);
        __atomic_store_n((uint32_t *)to.start, word, __ATOMIC_RELEASE);
        return;
    }
    for (size_t z = 0; z < extent.depth; z++)
        for (size_t y = 0; y < extent.height; y++)
            memmove(to.start + z * to.slice_pitch + y * to.row_pitch,
                    from.start + z * from.slice_pitch + y * from.row_pitch, extent.width);
}

static struct box payload_box(struct work *work)
{
    struct extent extent = work->copy.extent;
    return (struct box){work->payload, extent.width, extent.width * extent.height};
}

static CUresult run_copy(struct work *work, CUcontext context)
{
    struct box from = work->payload_size ? payload_box(work) : work->copy.from;
    copy_rows(work->copy.to, from, work->copy.extent);
    return CUDA_SUCCESS;
}

// One side of a CUDA_MEMCPY3D.
struct side {
    CUmemorytype type;
    const void *host;
    CUdeviceptr device;
    size_t x, y, z;
    size_t pitch;
    size_t height;
};

static CUresult locate(struct box *box, struct side side, struct extent extent)
{
    REQUIRE(side.type != CU_MEMORYTYPE_ARRAY, NOT_SUPPORTED);
    REQUIRE(side.type >= CU_MEMORYTYPE_HOST && side.type <= CU_MEMORYTYPE_UNIFIED, INVALID_VALUE);
    uint64_t base = side.type == CU_MEMORYTYPE_HOST ? (uintptr_t)side.host : side.device;
    bool one_row = extent.height == 1 && extent.depth == 1;
    REQUIRE(base && (one_row || side.pitch >= side.x + extent.width), INVALID_VALUE);
    REQUIRE(extent.depth == 1 || side.height >= side.y + extent.height, INVALID_VALUE);
    box->row_pitch = side.pitch;
    box->slice_pitch = side.pitch * side.height;
    uint64_t start = base + side.z * box->slice_pitch + side.y * side.pitch + side.x;
    uint64_t size =
        (extent.depth - 1) * box->slice_pitch + (extent.height - 1) * side.pitch + extent.width;
    bool pageable = side.type != CU_MEMORYTYPE_DEVICE && !allocation_at(start);
    REQUIRE(pageable || allocation_holding(start, size), INVALID_VALUE);
    box->start = (uint8_t *)start;
    return CUDA_SUCCESS;
}

CUresult work_for_copy(struct work **work, const CUDA_MEMCPY3D *c)
{
    struct extent extent = {c->WidthInBytes, c->Height, c->Depth};
    struct side source = {c->srcMemoryType, c->srcHost, c->srcDevice, c->srcXInBytes,
                          c->srcY,          c->srcZ,    c->srcPitch,  c->srcHeight};
    struct side target = {c->dstMemoryType, c->dstHost, c->dstDevice, c->dstXInBytes,
                          c->dstY,          c->dstZ,    c->dstPitch,  c->dstHeight};
    struct box from;
    struct box to;
    REQUIRE(extent.width && extent.height && extent.depth, INVALID_VALUE);
    TRY(locate(&from, source, extent));
    TRY(locate(&to, target, extent));
    *work = work_new(run_copy, CU_GRAPH_NODE_TYPE_MEMCPY, 0);
    (*work)->copy.to = to;
    (*work)->copy.from = from;
    (*work)->copy.extent = extent;
    (*work)->copy.description = *c;
    return CUDA_SUCCESS;
}

// Takes the source's bytes now, so that the caller may reuse them.
static struct work *stage(struct work *work)
{
    struct extent extent = work->copy.extent;
    size_t size = extent.width * extent.height * extent.depth;
    struct work *staged = work_new(run_copy, CU_GRAPH_NODE_TYPE_MEMCPY, size);
    staged->copy = work->copy;
    copy_rows(payload_box(staged), work->copy.from, extent);
    free(work);
    return staged;
}

static CUresult copy(const struct call *call, const CUDA_MEMCPY3D *description, CUstream stream,
                     enum timing timing)
{
    struct work *work;
    REQUIRE(description, INVALID_VALUE);
    TRY(stream_resolve(call, &stream));
    if (!description->WidthInBytes || !description->Height || !description->Depth)
        return CUDA_SUCCESS;
    if (timing == BLOCKING)
        TRY(capture_forbid_on_stream(stream));
    TRY(work_for_copy(&work, description));
    if (stream->capture)
        return stream_submit(stream, work);

    const struct allocation *from = allocation_at((uintptr_t)work->copy.from.start);
    const struct allocation *to = allocation_at((uintptr_t)work->copy.to.start);
    bool from_host = !from || allocation_is_on_host(from);
    bool to_host = !to || allocation_is_on_host(to);
    bool waits = !to || (from_host && to_host);
    if (timing == BLOCKING && from && to)
        waits = from->kind >= MEMORY_MANAGED || to->kind >= MEMORY_MANAGED;
    waits |= timing == BLOCKING && !from;
    TRY(stream_submit(stream, from || waits ? work : stage(work)));
    if (!waits)
        return CUDA_SUCCESS;
    CUcontext context = stream->context;
    queue_await(queue_position(stream));
    return context_report(context);
}

static CUresult copy_linear(const struct call *call, CUmemorytype to_type, uint64_t to,
                            CUmemorytype from_type, uint64_t from, size_t size, CUstream stream,
                            enum timing timing)
{
    CUDA_MEMCPY3D description = {
        .srcMemoryType = from_type,
        .srcHost = (void *)from,
        .srcDevice = from,
        .dstMemoryType = to_type,
        .dstHost = (void *)to,
        .dstDevice = to,
        .WidthInBytes = size,
        .Height = 1,
        .Depth = 1,
    };
    return copy(call, &description, stream, timing);
}

static CUresult copy_2d(const struct call *call, const CUDA_MEMCPY2D *flat, CUstream stream,
                        enum timing timing)
{
    REQUIRE(flat, INVALID_VALUE);
    CUDA_MEMCPY3D description = {
        .srcXInBytes = flat->srcXInBytes,
        .srcY = flat->srcY,
        .srcMemoryType = flat->srcMemoryType,
        .srcHost = flat->srcHost,
        .srcDevice = flat->srcDevice,
        .srcPitch = flat->srcPitch,
        .dstXInBytes = flat->dstXInBytes,
        .dstY = flat->dstY,
        .dstMemoryType = flat->dstMemoryType,
        .dstHost = flat->dstHost,
        .dstDevice = flat->dstDevice,
        .dstPitch = flat->dstPitch,
        .WidthInBytes = flat->WidthInBytes,
        .Height = flat->Height,
        .Depth = 1,
    };
    return copy(call, &description, stream, timing);
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size)
{
    ENTER(NEED_GOOD_CONTEXT);
    return copy_linear(&call, CU_MEMORYTYPE_UNIFIED, to, CU_MEMORYTYPE_UNIFIED, from, size, NULL,
                       BLOCKING);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
    ENTER(NEED_GOOD_CONTEXT);
    return copy_linear(&call, CU_MEMORYTYPE_UNIFIED, to, CU_MEMORYTYPE_UNIFIED, from, size, stream,
                       ASYNCHRONOUS);
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t size)
{
    ENTER(NEED_GOOD_CONTEXT);
    return copy_linear(&call, CU_MEMORYTYPE_DEVICE, to, CU_MEMORYTYPE_HOST, (uintptr_t)from, size,
                       NULL, BLOCKING);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size, CUstream stream)
{
    ENTER(NEED_GOOD_CONTEXT);
    return copy_linear(&call, CU_MEMORYTYPE_DEVICE, to, CU_MEMORYTYPE_HOST, (uintptr_t)from, size,
                       stream, ASYNCHRONOUS);
}

CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t size)
{
    ENTER(NEED_GOOD_CONTEXT);
    return copy_linear(&call, CU_MEMORYTYPE_HOST, (uintptr_t)to, CU_MEMORYTYPE_DEVICE, from, size,
                       NULL, BLOCKING);
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream stream)
{
    ENTER(NEED_GOOD_CONTEXT);
    return copy_linear(&call, CU_MEMORYTYPE_HOST, (uintptr_t)to, CU_MEMORYTYPE_DEVICE, from, size,
                       stream, ASYNCHRONOUS);
}

CUresult cuMemcpyDtoD_v2(CUdeviceptr to, CUdeviceptr from, size_t size)
{
    ENTER(NEED_GOOD_CONTEXT);
    return copy_linear(&call, CU_MEMORYTYPE_DEVICE, to, CU_MEMORYTYPE_DEVICE, from, size, NULL,
                       BLOCKING);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
    ENTER(NEED_GOOD_CONTEXT);
    return copy_linear(&call, CU_MEMORYTYPE_DEVICE, to, CU_MEMORYTYPE_DEVICE, from, size, stream,
                       ASYNCHRONOUS);
}

CUresult cuMemcpyPeer(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                      CUcontext from_context, size_t size)
{
    ENTER(NEED_GOOD_CONTEXT);
    return copy_linear(&call, CU_MEMORYTYPE_DEVICE, to, CU_MEMORYTYPE_DEVICE, from, size, NULL,
                       BLOCKING);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t size, CUstream stream)
{
    ENTER(NEED_GOOD_CONTEXT);
    return copy_linear(&call, CU_MEMORYTYPE_DEVICE, to, CU_MEMORYTYPE_DEVICE, from, size, stream,
                       ASYNCHRONOUS);
}

CUresult cuMemcpy2D_v2(const CUDA_MEMCPY2D *description)
{
    ENTER(NEED_GOOD_CONTEXT);
    return copy_2d(&call, description, NULL, BLOCKING);
}

CUresult cuMemcpy2DUnaligned_v2(const CUDA_MEMCPY2D *description)
{
    ENTER(NEED_GOOD_CONTEXT);
    return copy_2d(&call, description, NULL, BLOCKING);
}

CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D *description, CUstream stream)
{
    ENTER(NEED_GOOD_CONTEXT);
    return copy_2d(&call, description, stream, ASYNCHRONOUS);
}

CUresult cuMemcpy3D_v2(const CUDA_MEMCPY3D *description)
{
    ENTER(NEED_GOOD_CONTEXT);
    return copy(&call, description, NULL, BLOCKING);
}

CUresult cuMemcpy3DAsync_v2(const CUDA_MEMCPY3D *description, CUstream stream)
{
    ENTER(NEED_GOOD_CONTEXT);
    return copy(&call, description, stream, ASYNCHRONOUS);
}
