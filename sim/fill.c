// The memset calls.
#include "allocation.h"
#include "stream.h"

static CUresult run_fill(struct work *work, CUcontext context)
{
    for (size_t y = 0; y < work->fill.extent.height; y++) {
        uint8_t *row = work->fill.to.start + y * work->fill.to.row_pitch;
        size_t width = work->fill.extent.width;
        memcpy(row, &work->fill.pattern, work->fill.pattern_size);
        for (size_t done = work->fill.pattern_size; done < width; done *= 2)
            memcpy(row + done, row, min_u64(done, width - done));
    }
    return CUDA_SUCCESS;
}

CUresult work_for_fill(struct work **work, const CUDA_MEMSET_NODE_PARAMS *fill)
{
    unsigned unit = fill->elementSize;
    size_t width = mul_sat(fill->width, unit);
    REQUIRE((unit == 1 || unit == 2 || unit == 4) && fill->dst % unit == 0, INVALID_VALUE);
    REQUIRE(width && fill->height, INVALID_VALUE);
    REQUIRE(fill->height == 1 || (fill->pitch >= width && fill->pitch % unit == 0), INVALID_VALUE);
    REQUIRE(allocation_holding(fill->dst, (fill->height - 1) * fill->pitch + width), INVALID_VALUE);
    *work = work_new(run_fill, CU_GRAPH_NODE_TYPE_MEMSET, 0);
    (*work)->fill.to = (struct box){.start = (uint8_t *)fill->dst, .row_pitch = fill->pitch};
    (*work)->fill.extent = (struct extent){width, fill->height, 1};
    (*work)->fill.pattern = fill->value;
    (*work)->fill.pattern_size = unit;
    return CUDA_SUCCESS;
}

static CUresult fill_async(const struct call *call, CUDA_MEMSET_NODE_PARAMS fill, CUstream stream)
{
    struct work *work;
    if (!fill.width || !fill.height)
        return CUDA_SUCCESS;
    TRY(work_for_fill(&work, &fill));
    return stream_give(call, stream, work);
}

// Even these wait only when the host could see the result.
static CUresult fill_blocking(const struct call *call, CUDA_MEMSET_NODE_PARAMS fill)
{
    CUstream stream = NULL;
    TRY(stream_resolve(call, &stream));
    TRY(fill_async(call, fill, stream));
    const struct allocation *target = allocation_at(fill.dst);
    if (target && allocation_is_on_host(target))
        queue_await(queue_position(stream));
    return call->context->fault;
}

static CUDA_MEMSET_NODE_PARAMS rows(CUdeviceptr to, size_t pitch, unsigned value, unsigned unit,
                                    size_t width, size_t height)
{
    return (CUDA_MEMSET_NODE_PARAMS){to, pitch, value, unit, width, height};
}

CUresult cuMemsetD8_v2(CUdeviceptr to, unsigned char value, size_t count)
{
    ENTER(NEED_GOOD_CONTEXT);
    return fill_blocking(&call, rows(to, 0, value, sizeof value, count, 1));
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream)
{
    ENTER(NEED_GOOD_CONTEXT);
    return fill_async(&call, rows(to, 0, value, sizeof value, count, 1), stream);
}

CUresult cuMemsetD16_v2(CUdeviceptr to, unsigned short value, size_t count)
{
    ENTER(NEED_GOOD_CONTEXT);
    return fill_blocking(&call, rows(to, 0, value, sizeof value, count, 1));
}

CUresult cuMemsetD16Async(CUdeviceptr to, unsigned short value, size_t count, CUstream stream)
{
    ENTER(NEED_GOOD_CONTEXT);
    return fill_async(&call, rows(to, 0, value, sizeof value, count, 1), stream);
}

CUresult cuMemsetD32_v2(CUdeviceptr to, unsigned value, size_t count)
{
    ENTER(NEED_GOOD_CONTEXT);
    return fill_blocking(&call, rows(to, 0, value, sizeof value, count, 1));
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream)
{
    ENTER(NEED_GOOD_CONTEXT);
    return fill_async(&call, rows(to, 0, value, sizeof value, count, 1), stream);
}

CUresult cuMemsetD2D8_v2(CUdeviceptr to, size_t pitch, unsigned char value, size_t width,
                         size_t height)
{
    ENTER(NEED_GOOD_CONTEXT);
    return fill_blocking(&call, rows(to, pitch, value, sizeof value, width, height));
}

CUresult cuMemsetD2D8Async(CUdeviceptr to, size_t pitch, unsigned char value, size_t width,
                           size_t height, CUstream stream)
{
    ENTER(NEED_GOOD_CONTEXT);
    return fill_async(&call, rows(to, pitch, value, sizeof value, width, height), stream);
}

CUresult cuMemsetD2D16_v2(CUdeviceptr to, size_t pitch, unsigned short value, size_t width,
                          size_t height)
{
    ENTER(NEED_GOOD_CONTEXT);
    return fill_blocking(&call, rows(to, pitch, value, sizeof value, width, height));
}

CUresult cuMemsetD2D16Async(CUdeviceptr to, size_t pitch, unsigned short value, size_t width,
                            size_t height, CUstream stream)
{
    ENTER(NEED_GOOD_CONTEXT);
    return fill_async(&call, rows(to, pitch, value, sizeof value, width, height), stream);
}

CUresult cuMemsetD2D32_v2(CUdeviceptr to, size_t pitch, unsigned value, size_t width, size_t height)
{
    ENTER(NEED_GOOD_CONTEXT);
    return fill_blocking(&call, rows(to, pitch, value, sizeof value, width, height));
}

CUresult cuMemsetD2D32Async(CUdeviceptr to, size_t pitch, unsigned value, size_t width,
                            size_t height, CUstream stream)
{
    ENTER(NEED_GOOD_CONTEXT);
    return fill_async(&call, rows(to, pitch, value, sizeof value, width, height), stream);
}
