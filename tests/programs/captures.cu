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
