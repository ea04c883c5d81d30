// Work beside a capture, and the host memory that graphs copy.
#include <sys/mman.h>

#include "cases.h"

// A capture on a stream of its own, which forbids no call.
class OpenCapture
{
  public:
    const cudaStream_t stream = new_stream();

    OpenCapture()
    {
        OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    }

    cudaGraph_t end() const
    {
        cudaGraph_t graph;
        OK(cudaStreamEndCapture(stream, &graph));
        return graph;
    }
};

static cudaGraphExec_t executable_of(const std::function<void(cudaStream_t)> &work)
{
    OpenCapture capture;
    cudaGraphExec_t executable;
    work(capture.stream);
    cudaGraph_t graph = capture.end();
    OK(cudaGraphInstantiate(&executable, graph));
    OK(cudaGraphDestroy(graph));
    return executable;
}

static cudaGraphExec_t executable_that_copies(void *to, const void *from, size_t size)
{
    return executable_of([&](cudaStream_t stream) {
        OK(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream));
    });
}

static void run_to_its_end(cudaGraphExec_t executable)
{
    OK(cudaGraphLaunch(executable, nullptr));
    OK(cudaStreamSynchronize(nullptr));
}

static void store_42_slowly(void *word)
{
    usleep(100000);
    store((uint32_t *)word, 42);
}

CASE(an_upload_beside_a_capture_follows_the_host_function_that_fills_its_source)
{
    uint32_t *source = pinned_words(1), *device = device_words(1);
    cudaStream_t stream = new_stream();
    OpenCapture capture;
    OK(cudaLaunchHostFunc(stream, store_42_slowly, source));
    OK(cudaMemcpyAsync(device, source, sizeof *source, cudaMemcpyHostToDevice, stream));
    capture.end();
    OK(cudaStreamSynchronize(stream));
    EXPECT_EQ(read_word(device), 42);
}

CASE(freeing_pinned_memory_beside_a_capture_waits_for_its_upload)
{
    uint32_t *source = pinned_words(1), *device = device_words(1);
    cudaStream_t stream = new_stream();
    OK(cudaLaunchHostFunc(stream, store_42_slowly, source));
    OK(cudaMemcpyAsync(device, source, sizeof *source, cudaMemcpyHostToDevice, stream));
    OpenCapture capture;
    OK(cudaFreeHost(source));
    *pinned_words(1) = 7;
    capture.end();
    OK(cudaStreamSynchronize(stream));
    EXPECT_EQ(read_word(device), 42);
}

CASE(unregistering_beside_a_capture_waits_for_its_download)
{
    uint32_t *target = registered_words(1), *device = device_words(1);
    cudaStream_t stream = new_stream();
    pause_microseconds<<<1, 1, 0, stream>>>(100000);
    store_word<<<1, 1, 0, stream>>>(device, 42);
    OK(cudaMemcpyAsync(target, device, sizeof *target, cudaMemcpyDeviceToHost, stream));
    OpenCapture capture;
    OK(cudaHostUnregister(target));
    EXPECT_EQ(*target, 42);
    capture.end();
}

// The driver need not wait, since it does not hand the pages out again so soon.
ACTOR(free_pinned_memory_that_another_context_uses)
{
    uint32_t *source, unused;
    OK(cudaHostAlloc(&source, sizeof *source, cudaHostAllocPortable));
    *source = 42;
    CUcontext other;
    OK(cuCtxCreate(&other, nullptr, 0, 0));
    uint32_t *device = device_words(1);
    OK(cudaLaunchHostFunc(nullptr, store_42_slowly, &unused));
    OK(cudaMemcpyAsync(device, source, sizeof *source, cudaMemcpyHostToDevice));
    OK(cuCtxPopCurrent(&other));
    OK(cudaFreeHost(source));
    *pinned_words(1) = 7;
    OK(cuCtxPushCurrent(other));
    EXPECT_EQ(read_word(device), 42);
}

CASE(a_stream_captures_from_its_fork_until_the_capture_ends)
{
    uint32_t *word = device_words(1), runs = 0;
    cudaStream_t forked = new_stream(), bystander = new_stream();
    cudaEvent_t event = new_event();
    cudaStreamCaptureStatus status;
    store_word<<<1, 1, 0, forked>>>(word, 0);
    OK(cudaDeviceSynchronize());
    cudaGraphExec_t executable = executable_of([&](cudaStream_t origin) {
        OK(cudaEventRecord(event, origin));
        OK(cudaStreamWaitEvent(forked, event));
        OK(cudaStreamIsCapturing(forked, &status));
        EXPECT_EQ(status, cudaStreamCaptureStatusActive);
        OK(cudaLaunchHostFunc(
            forked, [](void *runs) { store((uint32_t *)runs, load((uint32_t *)runs) + 1); },
            &runs));
        store_word<<<1, 1, 0, forked>>>(word, 5);
        OK(cudaStreamIsCapturing(bystander, &status));
        EXPECT_EQ(status, cudaStreamCaptureStatusNone);
        OK(cudaStreamSynchronize(bystander));
        OK(cudaEventRecord(event, forked));
        OK(cudaStreamWaitEvent(origin, event));
    });
    OK(cudaStreamIsCapturing(forked, &status));
    EXPECT_EQ(status, cudaStreamCaptureStatusNone);
    EXPECT_EQ(read_word(word), 0);
    for (int round = 0; round < 3; round++)
        run_to_its_end(executable);
    EXPECT(read_word(word) == 5 && load(&runs) == 3);
}

// Returns another graph, which lives on. The buffer is unmapped.
static cudaGraphExec_t outlive_a_graph_that_copied(void *buffer, size_t size)
{
    uint32_t *device = device_words(size / sizeof *device);
    cudaGraphExec_t other = executable_of(
        [&](cudaStream_t stream) { OK(cudaMemsetAsync(device, 1, sizeof *device, stream)); });
    cudaGraphExec_t copier = executable_that_copies(device, buffer, size);
    run_to_its_end(copier);
    OK(cudaGraphExecDestroy(copier));
    EXPECT_EQ(munmap(buffer, size), 0);
    return other;
}

static void expect_pinned_memory_to_work(size_t size, const std::function<void()> &meanwhile)
{
    uint32_t *pinned[8], *device = device_words(1);
    for (uint32_t *&words : pinned)
        *(words = pinned_words(size / sizeof *words)) = 42;
    meanwhile();
    for (uint32_t *words : pinned) {
        OK(cudaMemsetAsync(device, 0, sizeof *device));
        OK(cudaMemcpyAsync(device, words, sizeof *words, cudaMemcpyHostToDevice));
        EXPECT_EQ(read_word(device), 42);
    }
}

CASE(pinned_memory_may_take_the_place_of_what_a_destroyed_graph_copied)
{
    cudaGraphExec_t other = outlive_a_graph_that_copied(map_words(4 * MIB), 4 * MIB);
    expect_pinned_memory_to_work(MIB / 2, [&] { OK(cudaGraphExecDestroy(other)); });
}

CASE(pinned_memory_may_take_the_place_of_what_an_idle_graph_copies)
{
    uint32_t *buffer = map_words(4 * MIB);
    cudaGraphExec_t copier = executable_that_copies(device_words(MIB), buffer, 4 * MIB);
    EXPECT_EQ(munmap(buffer, 4 * MIB), 0);
    expect_pinned_memory_to_work(MIB / 2, [&] { OK(cudaGraphExecDestroy(copier)); });
}

CASE(a_graph_does_not_touch_what_another_one_copied)
{
    uint32_t *buffer = map_words(4 * MIB);
    cudaGraphExec_t other = outlive_a_graph_that_copied(buffer, 4 * MIB);
    mmap(buffer, 4 * MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
    run_to_its_end(other);
}

CASE(graphs_that_copy_overlapping_memory_outlive_each_other)
{
    const size_t count = 3 * KIB, size = count * sizeof(uint32_t);
    uint32_t *buffer = map_words(2 * size), *device = device_words(count);
    cudaGraphExec_t first = executable_that_copies(device, buffer + 5, size);
    cudaGraphExec_t second = executable_that_copies(buffer + count / 2, device, size);
    std::fill_n(buffer, 2 * count, 3);
    run_to_its_end(first);
    OK(cudaGraphExecDestroy(first));
    std::fill_n(buffer, 2 * count, 4);
    run_to_its_end(second);
    for (size_t i = 0; i < 2 * count; i++)
        EXPECT_EQ(buffer[i], i - count / 2 < count ? 3 : 4);
}

CASE(a_graph_that_is_destroyed_while_it_runs_still_delivers)
{
    uint32_t *buffer = map_words(PAGE), *device = device_words(1);
    cudaGraphExec_t executable = executable_of([&](cudaStream_t stream) {
        pause_microseconds<<<1, 1, 0, stream>>>(50000);
        store_word<<<1, 1, 0, stream>>>(device, 42);
        OK(cudaMemcpyAsync(buffer, device, sizeof *device, cudaMemcpyDeviceToHost, stream));
    });
    OK(cudaGraphLaunch(executable, nullptr));
    OK(cudaGraphExecDestroy(executable));
    OK(cudaStreamSynchronize(nullptr));
    EXPECT_EQ(*buffer, 42);
}

CASE(memory_that_a_graph_copies_may_be_registered_and_unregistered)
{
    const size_t count = 4 * KIB, size = count * sizeof(uint32_t);
    uint32_t *buffer = map_words(size), *device = device_words(count);
    cudaGraphExec_t copier = executable_that_copies(device, buffer, size);
    for (uint32_t round = 1; round <= 4; round++) {
        if (round % 2)
            OK(cudaHostRegister(buffer, size, cudaHostRegisterDefault));
        else
            OK(cudaHostUnregister(buffer));
        std::fill_n(buffer, count, round);
        run_to_its_end(copier);
        EXPECT_EQ(read_word(device) + read_word(device + count - 1), 2 * round);
    }
}

CASE(an_updated_graph_copies_its_new_buffer)
{
    uint32_t *device = device_words(1), *buffer = map_words(PAGE);
    cudaGraphExec_t executable = executable_that_copies(device, buffer, sizeof *buffer);
    for (uint32_t round = 1; round <= 3; round++) {
        uint32_t *next = map_words(PAGE);
        OpenCapture capture;
        OK(cudaMemcpyAsync(device, next, sizeof *next, cudaMemcpyDefault, capture.stream));
        cudaGraph_t graph = capture.end();
        cudaGraphExecUpdateResultInfo info;
        OK(cudaGraphExecUpdate(executable, graph, &info));
        OK(cudaGraphDestroy(graph));
        EXPECT_EQ(mprotect(buffer, PAGE, PROT_NONE), 0);
        *(buffer = next) = round;
        run_to_its_end(executable);
        EXPECT_EQ(read_word(device), round);
    }
}

CASE(a_copy_node_of_an_executable_graph_takes_a_new_buffer)
{
    uint32_t *device = device_words(1);
    cudaGraph_t graph;
    cudaGraphNode_t node;
    cudaGraphExec_t executable;
    OK(cudaGraphCreate(&graph, 0));
    OK(cudaGraphAddMemcpyNode1D(&node, graph, nullptr, 0, device, map_words(PAGE), sizeof *device,
                                cudaMemcpyHostToDevice));
    OK(cudaGraphInstantiate(&executable, graph));
    for (uint32_t round = 1; round <= 3; round++) {
        uint32_t *next = map_words(PAGE);
        OK(cudaGraphExecMemcpyNodeSetParams1D(executable, node, device, next, sizeof *next,
                                              cudaMemcpyHostToDevice));
        *next = round;
        run_to_its_end(executable);
        EXPECT_EQ(read_word(device), round);
    }
}

// test_host_memory.py counts the shared files that it has mapped at each line.
ACTOR(let_graphs_come_and_go)
{
    uint32_t *device = device_words(MIB);
    cudaGraphExec_t lasting = executable_that_copies(device, map_words(PAGE), PAGE);
    run_to_its_end(lasting);
    for (int round = 0; round < 3; round++) {
        puts("ready");
        getchar();
        cudaGraphExec_t passing = executable_that_copies(device, map_words(MIB), MIB);
        OK(cudaGraphLaunch(passing, nullptr));
        OK(cudaGraphExecDestroy(passing));
        OK(cudaStreamSynchronize(nullptr));
    }
}

// Two folds around a fill, with a third on a stream that forks off and joins again.
static cudaGraph_t capture_folds(uint32_t *words, uint32_t value, int extra_folds = 0)
{
    static cudaStream_t origin = new_stream(), side = new_stream();
    static cudaEvent_t forked = new_event(), joined = new_event();
    cudaStreamCaptureStatus status;
    unsigned long long id, sides_id;
    cudaGraph_t growing, graph;
    size_t count;
    OK(cudaStreamBeginCapture(origin, cudaStreamCaptureModeGlobal));
    fold_word<<<1, 1, 0, origin>>>(words, value);
    OK(cudaStreamIsCapturing(side, &status));
    EXPECT_EQ(status, cudaStreamCaptureStatusNone);
    OK(cudaEventRecord(forked, origin));
    OK(cudaStreamWaitEvent(side, forked));
    OK(cudaStreamGetCaptureInfo(origin, &status, &id, &growing));
    OK(cudaStreamGetCaptureInfo(side, &status, &sides_id));
    EXPECT(status == cudaStreamCaptureStatusActive && id == sides_id);
    fold_word<<<1, 1, 0, side>>>(words + 1, value);
    OK(cudaMemsetAsync(words + 2, 1, sizeof *words, origin));
    OK(cudaEventRecord(joined, side));
    OK(cudaStreamWaitEvent(origin, joined));
    for (int i = 0; i <= extra_folds; i++)
        fold_word<<<1, 1, 0, origin>>>(words, value + 1);
    OK(cudaStreamEndCapture(origin, &graph));
    OK(cudaStreamIsCapturing(side, &status));
    OK(cudaGraphGetNodes(graph, nullptr, &count));
    EXPECT(status == cudaStreamCaptureStatusNone && graph == growing);
    EXPECT_EQ(count, 4 + extra_folds);
    return graph;
}

CASE(a_graph_is_captured_and_updated_again_and_again)
{
    uint32_t *words = device_words(3), first = 0, second = 0;
    cudaStream_t stream = new_stream();
    cudaGraphExec_t executable;
    cudaGraphExecUpdateResultInfo verdict;
    OK(cudaGraphInstantiate(&executable, capture_folds(words, 0)));
    for (uint32_t value = 1; value <= 5; value++) {
        cudaGraph_t graph = capture_folds(words, value);
        verdict.result = cudaGraphExecUpdateError;
        OK(cudaGraphExecUpdate(executable, graph, &verdict));
        EXPECT_EQ(verdict.result, cudaGraphExecUpdateSuccess);
        OK(cudaGraphDestroy(graph));
        OK(cudaGraphLaunch(executable, stream));
        OK(cudaStreamSynchronize(stream));
        first = folded(folded(first, value), value + 1);
        second = folded(second, value);
    }
    EXPECT(read_word(words) == first && read_word(words + 1) == second);
    EXPECT_EQ(read_word(words + 2), 0x01010101);
    OK(cudaGraphExecDestroy(executable));
}

CASE(an_update_that_does_not_fit_fails_at_once_after_many_that_did)
{
    uint32_t *words = device_words(3);
    cudaGraphExec_t executable;
    cudaGraphExecUpdateResultInfo verdict;
    cudaGraphNode_t node;
    OK(cudaGraphInstantiate(&executable, capture_folds(words, 0)));
    for (uint32_t value = 1; value <= 3; value++)
        OK(cudaGraphExecUpdate(executable, capture_folds(words, value), &verdict));
    cudaGraph_t edited = capture_folds(words, 4);
    OK(cudaGraphAddEmptyNode(&node, edited, nullptr, 0));
    EXPECT_EQ(cudaGraphExecUpdate(executable, edited, &verdict), cudaErrorGraphExecUpdateFailure);
    EXPECT_EQ(cudaGraphExecUpdate(executable, capture_folds(words, 5, 1), &verdict),
              cudaErrorGraphExecUpdateFailure);
    EXPECT_EQ(verdict.result, cudaGraphExecUpdateErrorTopologyChanged);
}

CASE(a_kernel_node_is_updated_again_and_again)
{
    uint32_t *word = device_words(1), value = 0, expected = 0;
    void *arguments[] = {&word, &value};
    cudaKernelNodeParams kernel = {(void *)fold_word, 1, 1, 0, arguments, nullptr};
    cudaStream_t stream = new_stream();
    cudaGraph_t graph;
    cudaGraphNode_t node;
    cudaGraphExec_t executable;
    OK(cudaGraphCreate(&graph, 0));
    OK(cudaGraphAddKernelNode(&node, graph, nullptr, 0, &kernel));
    OK(cudaGraphInstantiate(&executable, graph));
    for (value = 1; value <= 5; value++) {
        OK(cudaGraphExecKernelNodeSetParams(executable, node, &kernel));
        OK(cudaGraphLaunch(executable, stream));
        expected = folded(expected, value);
    }
    kernel.blockDim = 2048;
    EXPECT(cudaGraphExecKernelNodeSetParams(executable, node, &kernel) != cudaSuccess);
    OK(cudaStreamSynchronize(stream));
    EXPECT_EQ(read_word(word), expected);
}

CASE(a_copy_node_is_moved_along_an_array)
{
    constexpr uint32_t STEPS = 6, STRIDE = 4;
    uint32_t *array = device_words(STEPS * STRIDE), *word = device_words(1);
    cudaStream_t stream = new_stream();
    cudaGraph_t graph;
    cudaGraphNode_t node;
    cudaGraphExec_t executable;
    auto copy_to = [&](uint32_t *target) {
        return cudaGraphExecMemcpyNodeSetParams1D(executable, node, target, word, sizeof *word,
                                                  cudaMemcpyDeviceToDevice);
    };
    OK(cudaGraphCreate(&graph, 0));
    OK(cudaGraphAddMemcpyNode1D(&node, graph, nullptr, 0, array, word, sizeof *word,
                                cudaMemcpyDeviceToDevice));
    OK(cudaGraphInstantiate(&executable, graph));
    for (uint32_t step = 0; step < STEPS; step++) {
        store_word<<<1, 1, 0, stream>>>(word, step + 1);
        OK(copy_to(array + step * STRIDE));
        OK(cudaGraphLaunch(executable, stream));
    }
    EXPECT(copy_to(nullptr) != cudaSuccess);
    OK(cudaStreamSynchronize(stream));
    for (uint32_t step = 0; step < STEPS; step++)
        EXPECT_EQ(read_word(array + step * STRIDE), step + 1);
}

static void expect_spoilt_by(const std::function<void(cudaStream_t)> &forbidden)
{
    uint32_t *word = device_words(1);
    cudaStream_t stream = new_stream();
    cudaStreamCaptureStatus status;
    cudaGraph_t graph;
    fold_word<<<1, 1, 0, stream>>>(word, 1);
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    forbidden(stream);
    cudaGetLastError();
    fold_word<<<1, 1, 0, stream>>>(word, 2);
    EXPECT_EQ(cudaGetLastError(), cudaErrorStreamCaptureInvalidated);
    OK(cudaStreamIsCapturing(stream, &status));
    EXPECT_EQ(status, cudaStreamCaptureStatusInvalidated);
    EXPECT_EQ(cudaStreamEndCapture(stream, &graph), cudaErrorStreamCaptureInvalidated);
    fold_word<<<1, 1, 0, stream>>>(word, 3);
    OK(cudaStreamSynchronize(stream));
    EXPECT_EQ(read_word(word), folded(1, 3));
}

CASE(a_forbidden_call_spoils_the_capture_for_the_very_next_launch)
{
    auto allocate = [] {
        void *memory;
        EXPECT_EQ(cudaMalloc(&memory, 4), cudaErrorStreamCaptureUnsupported);
    };
    expect_spoilt_by([](cudaStream_t stream) { EXPECT(cudaStreamQuery(stream) != cudaSuccess); });
    expect_spoilt_by([&](cudaStream_t) { allocate(); });
    expect_spoilt_by([&](cudaStream_t) { in_another_thread(allocate); });
}

// The simulator is told to refuse the second launch.
ACTOR(lose_a_launch_in_a_capture)
{
    uint32_t *word = device_words(1);
    cudaStream_t stream = new_stream();
    cudaGraph_t graph;
    fold_word<<<1, 1, 0, stream>>>(word, 1);
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    fold_word<<<1, 1, 0, stream>>>(word, 2);
    EXPECT_EQ(cudaStreamEndCapture(stream, &graph), cudaErrorStreamCaptureInvalidated);
    fold_word<<<1, 1, 0, stream>>>(word, 3);
    OK(cudaStreamSynchronize(stream));
    EXPECT_EQ(read_word(word), folded(1, 3));
}

ACTOR(make_many_streams)
{
    std::vector<cudaStream_t> streams(128);
    for (size_t i = 0; i < streams.size(); i++)
        OK(cudaStreamCreateWithPriority(&streams[i], i % 2, -(int)(i / 2 % 2)));
    for (size_t i = 0; i < streams.size(); i++) {
        unsigned flags;
        int priority;
        OK(cudaStreamGetFlags(streams[i], &flags));
        OK(cudaStreamGetPriority(streams[i], &priority));
        EXPECT(flags == i % 2 && priority == -(int)(i / 2 % 2));
        OK(cudaStreamDestroy(streams[i]));
    }
}

CASE(chains_of_launches_are_captured_as_pytorch_does)
{
    uint32_t *words = device_words(2), wanted = 0;
    cudaStream_t stream = new_stream();
    std::vector<cudaGraphExec_t> executables(20);
    unsigned long long last_id = 0;
    for (size_t length = 1; length <= executables.size(); length++) {
        cudaStreamCaptureStatus status;
        unsigned long long id;
        cudaGraph_t graph;
        size_t count;
        OK(cudaDeviceSynchronize());
        fold_word<<<1, 1, 0, stream>>>(words + 1, 0);
        OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        OK(cudaStreamGetCaptureInfo(stream, &status, &id));
        EXPECT(status == cudaStreamCaptureStatusActive && id != last_id);
        last_id = id;
        for (size_t i = 0; i < length; i++)
            fold_word<<<1, 1, 0, stream>>>(words, length);
        OK(cudaStreamEndCapture(stream, &graph));
        OK(cudaGraphGetNodes(graph, nullptr, &count));
        EXPECT_EQ(count, length);
        OK(cudaGraphInstantiateWithFlags(&executables[length - 1], graph, 0));
        OK(cudaGraphDestroy(graph));
    }
    for (size_t length = 1; length <= executables.size(); length++) {
        OK(cudaGraphLaunch(executables[length - 1], stream));
        for (size_t i = 0; i < length; i++)
            wanted = folded(wanted, length);
    }
    OK(cudaStreamSynchronize(stream));
    EXPECT_EQ(read_word(words), wanted);
}

CASE(a_wait_after_an_instantiation_still_waits_for_slow_work)
{
    uint32_t *word = pinned_words(1);
    cudaStream_t stream = new_stream();
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    OK(cudaGraphCreate(&graph, 0));
    for (uint32_t microseconds : {0, 0, 30000, 0}) {
        pause_microseconds<<<1, 1, 0, stream>>>(microseconds);
        store_word<<<1, 1, 0, stream>>>(word, microseconds + 1);
        OK(cudaGraphInstantiateWithFlags(&executable, graph, 0));
        OK(cudaDeviceSynchronize());
        EXPECT_EQ(load(word), microseconds + 1);
    }
}

// The failed call makes a client ask the driver from then on.
CASE(a_capture_keeps_its_id)
{
    uint32_t *word = device_words(1);
    cudaStream_t origins[] = {new_stream(), new_stream()}, side = new_stream();
    cudaEvent_t event = new_event();
    auto id_of = [](cudaStream_t stream) {
        cudaStreamCaptureStatus status;
        unsigned long long id;
        OK(cudaStreamGetCaptureInfo(stream, &status, &id));
        EXPECT_EQ(status, cudaStreamCaptureStatusActive);
        return id;
    };
    fold_word<<<1, 1, 0, side>>>(word, 0);
    for (cudaStream_t origin : origins)
        OK(cudaStreamBeginCapture(origin, cudaStreamCaptureModeRelaxed));
    unsigned long long ids[] = {id_of(origins[0]), id_of(origins[1])};
    EXPECT(ids[0] != ids[1]);
    float milliseconds;
    EXPECT(cudaEventElapsedTime(&milliseconds, event, event) && cudaGetLastError());
    OK(cudaEventRecordWithFlags(event, origins[0], cudaEventRecordDefault));
    OK(cudaStreamWaitEvent(side, event));
    EXPECT(id_of(side) == ids[0] && id_of(origins[0]) == ids[0] && id_of(origins[1]) == ids[1]);
}
