// culvert makes allocations of over a MiB out of mapped pieces. They must pass for the driver's
// own.
#include "cases.h"

static constexpr size_t SEVERAL_PIECES = 300 * MIB + 1000;

static uint64_t attribute_of(CUdeviceptr address, CUpointer_attribute attribute)
{
    uint64_t value = 0;
    OK(cuPointerGetAttribute(&value, attribute, address));
    return value;
}

static CUdeviceptr large(size_t size = SEVERAL_PIECES)
{
    void *start;
    OK(cudaMalloc(&start, size));
    return (CUdeviceptr)start;
}

CASE(a_large_allocation_is_one_range)
{
    CUdeviceptr start = large(), last = start + SEVERAL_PIECES - 1, base;
    CUcontext context;
    size_t size;
    OK(cuCtxGetCurrent(&context));
    EXPECT_EQ(attribute_of(last, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR), start);
    EXPECT_EQ(attribute_of(last, CU_POINTER_ATTRIBUTE_RANGE_SIZE), SEVERAL_PIECES);
    EXPECT_EQ(attribute_of(last, CU_POINTER_ATTRIBUTE_CONTEXT), (uintptr_t)context);
    EXPECT_EQ(attribute_of(last, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE), 1);
    EXPECT_EQ(attribute_of(last, CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES), 0);
    EXPECT_EQ(attribute_of(last, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE), 0);
    EXPECT_EQ(attribute_of(last, CU_POINTER_ATTRIBUTE_BUFFER_ID),
              attribute_of(start, CU_POINTER_ATTRIBUTE_BUFFER_ID));
    OK(cuMemGetAddressRange(&base, &size, last));
    EXPECT(base == start && size == SEVERAL_PIECES);

    unsigned on = 1;
    EXPECT_EQ(attribute_of(start, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS), 0);
    OK(cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, start));
    EXPECT_EQ(attribute_of(last, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS), 1);
}

CASE(a_large_allocation_is_no_mapping_and_ends_at_its_size)
{
    CUdeviceptr start = large(), end = start + SEVERAL_PIECES;
    CUmemGenericAllocationHandle handle;
    EXPECT_EQ(cuMemRetainAllocationHandle(&handle, (void *)start), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(cuMemUnmap(start, 2 * MIB), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(cuMemsetD8(end - 4, 0, 4 * KIB), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(cuMemcpyDtoD(start, end - 4, 4 * KIB), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(cuMemFree(start + 2 * MIB), CUDA_ERROR_INVALID_VALUE);
    Bytes sent = noise(8 * MIB, 1);
    auto *across = (uint8_t *)start + 124 * MIB;
    OK(cudaMemcpy(across, sent.data(), sent.size(), cudaMemcpyHostToDevice));
    EXPECT(download(across, sent.size()) == sent);
    OK(cuMemFree(start));
    EXPECT_EQ(cuMemFree(start), CUDA_ERROR_INVALID_VALUE);
}

static void free_while_in_use()
{
    auto *words = (uint32_t *)large(4 * MIB);
    uint32_t *done = pinned_words(1);
    cudaStream_t busy = new_stream();
    pause_microseconds<<<1, 1, 0, busy>>>(50000);
    store_word<<<1, 1, 0, busy>>>(words, 1);
    store_word<<<1, 1, 0, busy>>>(done, 1);
    OK(cudaFree(words));
    EXPECT_EQ(load(done), 1);
    OK(cudaStreamSynchronize(busy));
}

CASE(freeing_a_large_allocation_waits_for_its_work_and_spares_a_relaxed_capture)
{
    free_while_in_use();
    cudaStream_t captured = new_stream();
    cudaGraph_t graph;
    OK(cudaStreamBeginCapture(captured, cudaStreamCaptureModeRelaxed));
    free_while_in_use();
    OK(cudaStreamEndCapture(captured, &graph));
}

CASE(a_large_allocation_spoils_a_global_capture)
{
    cudaStream_t captured = new_stream();
    cudaGraph_t graph;
    void *start;
    OK(cudaStreamBeginCapture(captured, cudaStreamCaptureModeGlobal));
    EXPECT_EQ(cudaMalloc(&start, 4 * MIB), cudaErrorStreamCaptureUnsupported);
    EXPECT_EQ(cudaStreamEndCapture(captured, &graph), cudaErrorStreamCaptureInvalidated);
}

CASE(a_large_allocation_ends_with_its_context)
{
    CUcontext context;
    CUdeviceptr start;
    unsigned type;
    OK(cuInit(0));
    OK(cuCtxCreate(&context, nullptr, 0, 0));
    OK(cuMemAlloc(&start, SEVERAL_PIECES));
    OK(cuCtxDestroy(context));
    OK(cudaSetDevice(0));
    EXPECT_EQ(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, start),
              CUDA_ERROR_INVALID_VALUE);
}

CASE(a_large_pooled_allocation_is_not_reused_before_its_stream_has_freed_it)
{
    cudaMemPool_t pool;
    uint64_t everything = UINT64_MAX, used;
    cudaStream_t first = new_stream(), second = new_stream();
    uint32_t *early, *late;
    OK(cudaDeviceGetDefaultMemPool(&pool, 0));
    OK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &everything));
    OK(cudaMallocAsync(&early, 8 * MIB, first));
    EXPECT_EQ(attribute_of((CUdeviceptr)early, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE),
              (uintptr_t)pool);
    pause_microseconds<<<1, 1, 0, first>>>(50000);
    store_word<<<1, 1, 0, first>>>(early, 1);
    OK(cudaFreeAsync(early, first));
    OK(cudaMallocAsync(&late, 8 * MIB, second));
    store_word<<<1, 1, 0, second>>>(late, 2);
    OK(cudaDeviceSynchronize());
    EXPECT_EQ(read_word(late), 2);
    OK(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrUsedMemCurrent, &used));
    EXPECT_EQ(used, 8 * MIB);
    OK(cudaFreeAsync(late, second));
    OK(cudaDeviceSynchronize());
    OK(cudaMemPoolTrimTo(pool, 0));
    OK(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemCurrent, &used));
    EXPECT_EQ(used, 0);
}

CASE(no_box_or_node_runs_past_a_large_allocation)
{
    constexpr size_t ROW = MIB, SIZE = 3 * ROW; // its last granule has room for another row
    char *start = (char *)large(SIZE), *roomy = (char *)large(2 * SIZE);
    cudaGraph_t graph;
    cudaGraphNode_t node;
    OK(cudaGraphCreate(&graph, 0));
    for (size_t rows : {3, 4}) {
        cudaError_t wanted = rows * ROW > SIZE ? cudaErrorInvalidValue : cudaSuccess;
        cudaMemsetParams fill = {start, ROW, 0, 1, ROW, rows};
        EXPECT_EQ(cudaMemset2D(start, ROW, 0, ROW, rows), wanted);
        EXPECT_EQ(cudaMemcpy2D(start, ROW, roomy, ROW, ROW, rows, cudaMemcpyDeviceToDevice),
                  wanted);
        EXPECT_EQ(cudaMemcpy2D(roomy, ROW, start, ROW, ROW, rows, cudaMemcpyDeviceToDevice),
                  wanted);
        EXPECT_EQ(cudaGraphAddMemsetNode(&node, graph, nullptr, 0, &fill), wanted);
        EXPECT_EQ(cudaGraphAddMemcpyNode1D(&node, graph, nullptr, 0, start, roomy, rows * ROW,
                                           cudaMemcpyDeviceToDevice),
                  wanted);
    }
}

// The simulator has no such batches, so one that fits is not supported there.
ACTOR(no_batch_of_boxes_runs_past_a_large_allocation)
{
    constexpr size_t ROW = MIB, SIZE = 3 * ROW;
    char *start = (char *)large(SIZE), *roomy = (char *)large(2 * SIZE);
    cudaStream_t stream = new_stream();
    for (size_t depth : {3, 4}) {
        for (bool reads : {false, true}) {
            CUDA_MEMCPY3D_BATCH_OP copy = {};
            copy.src.type = copy.dst.type = CU_MEMCPY_OPERAND_TYPE_POINTER;
            copy.src.op.ptr.ptr = (CUdeviceptr)(reads ? start : roomy);
            copy.dst.op.ptr.ptr = (CUdeviceptr)(reads ? roomy : start);
            copy.extent = {ROW / 2, 2, depth};
            copy.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
            CUresult result = UNLINKED(cuMemcpy3DBatchAsync_v2)(1, &copy, 0, stream);
            EXPECT_EQ(result == CUDA_ERROR_INVALID_VALUE, depth * ROW > SIZE);
        }
    }
}
