// Programs that repeat an allocation or a capture, which the client then answers itself.
#include <set>

#include "cases.h"

constexpr int ROUNDS = 5;

// Returns the block of the last round, which has been freed.
static uint32_t *allocate_and_free(size_t size, cudaStream_t pooled_in = nullptr)
{
    uint32_t *block;
    for (int round = 0; round < ROUNDS; round++) {
        OK(pooled_in ? cudaMallocAsync(&block, size, pooled_in) : cudaMalloc(&block, size));
        OK(pooled_in ? cudaFreeAsync(block, pooled_in) : cudaFree(block));
    }
    return block;
}

ACTOR(allocate_and_free_a_small_block_again_and_again)
{
    for (int times = 0; times < 20; times++)
        allocate_and_free(1000);
}

CASE(a_block_that_is_allocated_again_and_again_is_freed_for_every_purpose)
{
    uint32_t word = 0;
    cudaPointerAttributes facts;
    EXPECT_EQ(cudaFree(allocate_and_free(KIB)), cudaErrorInvalidValue);
    EXPECT_EQ(cudaMemset(allocate_and_free(KIB), 0, sizeof word), cudaErrorInvalidValue);
    EXPECT(cuMemcpyDtoH(&word, (CUdeviceptr)allocate_and_free(KIB), sizeof word));
    OK(cudaPointerGetAttributes(&facts, allocate_and_free(KIB)));
    EXPECT_EQ(facts.type, cudaMemoryTypeUnregistered);
    cudaStream_t stream = new_stream();
    uint32_t *pooled = allocate_and_free(KIB, stream);
    OK(cudaStreamSynchronize(stream));
    EXPECT(cudaFreeAsync(pooled, stream) != cudaSuccess);
}

CASE(each_allocation_has_an_id_of_its_own)
{
    std::set<unsigned long long> ids;
    for (int round = 1; round <= ROUNDS; round++) {
        unsigned long long id, again;
        uint32_t *block = device_words(1);
        OK(cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, (CUdeviceptr)block));
        OK(cuPointerGetAttribute(&again, CU_POINTER_ATTRIBUTE_BUFFER_ID, (CUdeviceptr)block));
        EXPECT(id == again && ids.insert(id).second);
        OK(cudaFree(block));
    }
}

CASE(a_repeated_free_waits_for_the_work_on_its_block)
{
    uint32_t *host = pinned_words(1), *block;
    cudaStream_t stream = new_stream();
    for (uint32_t round = 1; round <= ROUNDS; round++) {
        OK(cudaMalloc(&block, KIB));
        pause_microseconds<<<1, 1, 0, stream>>>(5000);
        store_word<<<1, 1, 0, stream>>>(block, round);
        store_word<<<1, 1, 0, stream>>>(host, round);
        OK(cudaFree(block));
        EXPECT_EQ(load(host), round);
    }
}

CASE(no_call_waits_for_work_that_began_after_a_free)
{
    Gate gate;
    size_t available, total;
    cudaStream_t stream = new_stream();
    allocate_and_free(KIB);
    allocate_and_free(KIB, stream);
    gate.hold(stream);
    OK(cudaMemGetInfo(&available, &total));
    gate.open();
    OK(cudaDeviceSynchronize());
}

static uint64_t figure_of(cudaMemPool_t pool, cudaMemPoolAttr which)
{
    uint64_t figure;
    OK(cudaMemPoolGetAttribute(pool, which, &figure));
    return figure;
}

CASE(a_pool_is_empty_after_its_last_free_and_a_wait)
{
    cudaMemPool_t pool;
    cudaStream_t stream = new_stream();
    OK(cudaDeviceGetDefaultMemPool(&pool, 0));
    allocate_and_free(4 * MIB, stream);
    OK(cudaStreamSynchronize(stream));
    EXPECT_EQ(figure_of(pool, cudaMemPoolAttrUsedMemCurrent), 0);
    EXPECT_EQ(figure_of(pool, cudaMemPoolAttrReservedMemCurrent), 0);
}

CASE(a_block_that_was_freed_behind_work_goes_to_no_other_stream)
{
    Gate gate;
    cudaStream_t held = new_stream(), other = new_stream();
    uint32_t *first, *second;
    store_word<<<1, 1, 0, other>>>(device_words(1), 0);
    gate.hold(held);
    allocate_and_free(KIB, held);
    OK(cudaMallocAsync(&first, KIB, held));
    store_word<<<1, 1, 0, held>>>(first, 1);
    OK(cudaFreeAsync(first, held));
    OK(cudaMallocAsync(&second, KIB, other));
    store_word<<<1, 1, 0, other>>>(second, 2);
    let_others_run();
    gate.open();
    OK(cudaDeviceSynchronize());
    EXPECT_EQ(read_word(second), 2);
}

CASE(an_allocation_comes_from_the_pool_that_is_current)
{
    cudaMemPoolProps properties = {cudaMemAllocationTypePinned, {}, {cudaMemLocationTypeDevice, 0}};
    cudaMemPool_t pool;
    cudaStream_t stream = new_stream();
    uint32_t *old, *block;
    OK(cudaMemPoolCreate(&pool, &properties));
    allocate_and_free(KIB, stream);
    OK(cudaMallocAsync(&old, KIB, stream));
    OK(cudaDeviceSetMemPool(0, pool));
    OK(cudaFreeAsync(old, stream));
    OK(cudaMallocAsync(&block, KIB, stream));
    EXPECT_EQ(figure_of(pool, cudaMemPoolAttrUsedMemCurrent), KIB);
}

CASE(a_free_before_a_capture_is_no_part_of_it)
{
    uint32_t *word = device_words(1);
    cudaStream_t stream = new_stream();
    cudaGraph_t graph;
    size_t count;
    fold_word<<<1, 1, 0, stream>>>(word, 1);
    allocate_and_free(KIB, stream);
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    fold_word<<<1, 1, 0, stream>>>(word, 1);
    store_word<<<1, 1, 0, stream>>>(word, 1);
    OK(cudaStreamEndCapture(stream, &graph));
    OK(cudaGraphGetNodes(graph, nullptr, &count));
    EXPECT_EQ(count, 2);
}

CASE(a_reset_context_gives_out_none_of_the_blocks_of_the_old_one)
{
    allocate_and_free(KIB);
    OK(cudaDeviceReset());
    uint32_t *block = device_words(KIB / sizeof *block);
    store_word<<<1, 1>>>(block, 3);
    EXPECT_EQ(read_word(block), 3);
}

static cudaGraph_t capture_chain(cudaStream_t stream, uint32_t *word, uint32_t value, int length)
{
    cudaGraph_t graph;
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    for (int i = 0; i < length; i++)
        fold_word<<<1, 1, 0, stream>>>(word, value);
    OK(cudaStreamEndCapture(stream, &graph));
    return graph;
}

CASE(a_step_allocates_captures_updates_launches_frees_and_reads)
{
    constexpr int KERNELS = 100;
    cudaStream_t stream = new_stream();
    cudaGraphExec_t executable = nullptr;
    cudaGraphExecUpdateResultInfo verdict;
    uint32_t *result = pinned_words(1), *scratch;
    for (uint32_t step = 1; step <= 6; step++) {
        OK(cudaMallocAsync(&scratch, 4 * MIB, stream));
        OK(cudaMemsetAsync(scratch, 0, sizeof *scratch, stream));
        cudaGraph_t graph = capture_chain(stream, scratch, step, KERNELS);
        OK(executable ? cudaGraphExecUpdate(executable, graph, &verdict)
                      : cudaGraphInstantiate(&executable, graph));
        OK(cudaGraphDestroy(graph));
        OK(cudaGraphLaunch(executable, stream));
        OK(cudaMemcpyAsync(result, scratch, sizeof *result, cudaMemcpyDeviceToHost, stream));
        OK(cudaFreeAsync(scratch, stream));
        OK(cudaStreamSynchronize(stream));
        uint32_t expected = 0;
        for (int i = 0; i < KERNELS; i++)
            expected = folded(expected, step);
        EXPECT_EQ(*result, expected);
    }
}

static void launch_and_wait(cudaGraph_t graph)
{
    cudaGraphExec_t executable;
    OK(cudaGraphInstantiate(&executable, graph));
    OK(cudaGraphLaunch(executable, nullptr));
    OK(cudaDeviceSynchronize());
}

CASE(the_graph_of_a_repeated_capture_is_like_any_other)
{
    uint32_t *word = device_words(1), expected = 0;
    cudaStream_t stream = new_stream();
    for (uint32_t round = 1; round <= ROUNDS; round++) {
        cudaGraph_t graph = capture_chain(stream, word, round, 2), growing;
        cudaGraphNode_t nodes[2], added;
        size_t count = 2;
        OK(cudaGraphGetNodes(graph, nodes, &count));
        OK(cudaGraphAddEmptyNode(&added, graph, nodes, count));
        launch_and_wait(graph);
        OK(cudaGraphDestroy(graph));
        expected = folded(folded(expected, round), round);

        // The driver may put this one where that was.
        cudaStreamCaptureStatus status;
        OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        OK(cudaStreamGetCaptureInfo(stream, &status, nullptr, &growing));
        OK(cudaStreamEndCapture(stream, &graph));
        EXPECT(graph == growing);
        OK(cudaGraphDestroy(graph));
    }
    EXPECT_EQ(read_word(word), expected);
}

CASE(another_threads_forbidden_call_spoils_only_a_repeated_capture)
{
    uint32_t *word = device_words(1);
    cudaStream_t stream = new_stream();
    cudaGraph_t graph;
    for (int round = 0; round < ROUNDS; round++)
        capture_chain(stream, word, 1, 1);
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    fold_word<<<1, 1, 0, stream>>>(word, 1);
    in_another_thread([&] { EXPECT(cudaMalloc((void **)&graph, KIB) != cudaSuccess); });
    EXPECT_EQ(cudaStreamEndCapture(stream, &graph), cudaErrorStreamCaptureInvalidated);
    for (int round = 0; round < 20; round++) {
        capture_chain(stream, word, 1, 1);
        in_another_thread([&] { OK(cudaMalloc((void **)&graph, KIB)); });
    }
}

static std::vector<cudaGraphNode_t> last_nodes_of(cudaStream_t stream)
{
    cudaStreamCaptureStatus status;
    const cudaGraphNode_t *nodes;
    size_t count;
    OK(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, nullptr, &count));
    return {nodes, nodes + count};
}

// As PyTorch asks at each allocation.
CASE(the_last_nodes_of_a_capture_are_those_of_its_graph)
{
    uint32_t *words = device_words(2);
    cudaStream_t stream = new_stream(), side = new_stream();
    cudaEvent_t event = new_event();
    cudaGraph_t graph;
    std::set<cudaGraphNode_t> seen;
    fold_word<<<1, 1, 0, stream>>>(words, 1);
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    EXPECT(last_nodes_of(stream).empty());
    for (int i = 0; i < 30; i++) {
        fold_word<<<1, 1, 0, stream>>>(words, 1);
        auto last = last_nodes_of(stream);
        EXPECT(last.size() == 1 && last == last_nodes_of(stream) && seen.insert(last[0]).second);
    }
    auto fork = last_nodes_of(stream);
    OK(cudaEventRecord(event, stream));
    OK(cudaStreamWaitEvent(side, event));
    EXPECT(last_nodes_of(side) == fork);
    std::set<cudaGraphNode_t> ends;
    for (cudaStream_t branch : {stream, side}) {
        fold_word<<<1, 1, 0, branch>>>(words + (branch == side), 1);
        ends.insert(last_nodes_of(branch).at(0));
    }
    OK(cudaEventRecord(event, side));
    OK(cudaStreamWaitEvent(stream, event));
    auto joined = last_nodes_of(stream);
    EXPECT(ends == std::set<cudaGraphNode_t>(joined.begin(), joined.end()));
    OK(cudaStreamEndCapture(stream, &graph));

    seen.insert(ends.begin(), ends.end());
    std::vector<cudaGraphNode_t> all(seen.size());
    size_t count = all.size();
    cudaGraphNodeType type;
    OK(cudaGraphGetNodes(graph, all.data(), &count));
    EXPECT(count == 32 && seen == std::set<cudaGraphNode_t>(all.begin(), all.end()));
    OK(cudaGraphNodeGetType(fork[0], &type));
    EXPECT_EQ(type, cudaGraphNodeTypeKernel);
    OK(cudaGraphDestroy(graph));
}
