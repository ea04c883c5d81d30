// Graphs, captured and built by hand.
#include "cases.h"

static cudaGraph_t capture(cudaStream_t stream, const std::function<void()> &work)
{
    cudaGraph_t graph;
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    work();
    OK(cudaStreamEndCapture(stream, &graph));
    return graph;
}

// The executable graph must not need the one that it was made from.
static cudaGraphExec_t instantiate(cudaGraph_t graph)
{
    cudaGraphExec_t executable;
    OK(cudaGraphInstantiate(&executable, graph, 0));
    OK(cudaGraphDestroy(graph));
    return executable;
}

static void replay(cudaGraphExec_t executable, cudaStream_t stream)
{
    OK(cudaGraphLaunch(executable, stream));
    OK(cudaStreamSynchronize(stream));
}

static cudaStreamCaptureStatus status_of(cudaStream_t stream)
{
    cudaStreamCaptureStatus status;
    OK(cudaStreamIsCapturing(stream, &status));
    return status;
}

// host[0] goes through a host function, the device and a kernel into host[1].
static void expect_replays_use(uint32_t *host)
{
    uint32_t *device = device_words(1);
    cudaStream_t stream = new_stream();
    host[0] = host[1] = 0;
    cudaGraphExec_t executable = instantiate(capture(stream, [&] {
        OK(cudaLaunchHostFunc(
            stream, [](void *word) { *(uint32_t *)word += 1000; }, host));
        OK(cudaMemcpyAsync(device, host, sizeof *host, cudaMemcpyHostToDevice, stream));
        fold_word<<<1, 1, 0, stream>>>(device, 5);
        OK(cudaMemcpyAsync(host + 1, device, sizeof *host, cudaMemcpyDeviceToHost, stream));
    }));
    OK(cudaDeviceSynchronize());
    EXPECT(host[0] == 0 && host[1] == 0 && read_word(device) == 0);
    for (uint32_t round = 1; round <= 10; round++) {
        host[0] = round;
        replay(executable, stream);
        EXPECT_EQ(host[1], folded(round + 1000, 5));
    }
    OK(cudaGraphExecDestroy(executable));
}

CASE(replays_use_pinned_memory_as_it_is_then)
{
    expect_replays_use(pinned_words(2));
}

// The driver reads a pageable source when the graph is launched, so no host function writes it.
CASE(replays_use_pageable_memory_as_it_is_at_launch)
{
    uint32_t host[2] = {0, 0};
    uint32_t *device = device_words(1);
    cudaStream_t stream = new_stream();
    cudaGraphExec_t executable = instantiate(capture(stream, [&] {
        OK(cudaMemcpyAsync(device, host, sizeof *host, cudaMemcpyHostToDevice, stream));
        fold_word<<<1, 1, 0, stream>>>(device, 5);
        OK(cudaMemcpyAsync(host + 1, device, sizeof *host, cudaMemcpyDeviceToHost, stream));
    }));
    for (uint32_t round : {1, 2, 2, 3}) {
        host[0] = round;
        host[1] = 0;
        replay(executable, stream);
        EXPECT_EQ(host[1], folded(round, 5));
    }
    OK(cudaGraphExecDestroy(executable));
}

CASE(replays_use_registered_memory_as_it_is_then)
{
    std::vector<uint32_t> host(2);
    OK(cudaHostRegister(host.data(), 2 * sizeof host[0], cudaHostRegisterDefault));
    expect_replays_use(host.data());
    OK(cudaHostUnregister(host.data()));
}

CASE(an_event_draws_other_threads_streams_into_a_capture)
{
    uint32_t *word = device_words(1);
    cudaStream_t origin = new_stream(), side = new_stream();
    cudaEvent_t event = new_event();
    fold_word<<<1, 1, 0, side>>>(word, 0); // from here on this launch could be queued
    cudaGraph_t graph = capture(origin, [&] {
        fold_word<<<1, 1, 0, origin>>>(word, 1);
        OK(cudaEventRecord(event, origin));
        in_another_thread([&] {
            EXPECT_EQ(status_of(side), cudaStreamCaptureStatusNone);
            OK(cudaStreamWaitEvent(side, event));
            EXPECT_EQ(status_of(side), cudaStreamCaptureStatusActive);
            fold_word<<<1, 1, 0, side>>>(word, 2);
            OK(cudaEventRecord(event, side));
        });
        OK(cudaStreamWaitEvent(origin, event));
        fold_word<<<1, 1, 0, origin>>>(word, 3);
    });
    size_t nodes;
    OK(cudaGraphGetNodes(graph, nullptr, &nodes));
    EXPECT(nodes == 3 && status_of(side) == cudaStreamCaptureStatusNone);
    OK(cudaDeviceSynchronize());
    replay(instantiate(graph), origin);
    EXPECT_EQ(read_word(word), folded(folded(1, 2), 3));
}

CASE(a_forbidden_call_ends_the_capture_and_nothing_else)
{
    uint32_t *word = device_words(1);
    cudaStream_t stream = new_stream(cudaStreamDefault);
    void *memory;
    std::pair<std::function<cudaError_t()>, cudaError_t> forbidden[] = {
        {[&] { return cudaStreamSynchronize(stream); }, cudaErrorStreamCaptureUnsupported},
        {[&] { return cudaStreamQuery(stream); }, cudaErrorStreamCaptureUnsupported},
        {[&] { return cudaMalloc(&memory, 64); }, cudaErrorStreamCaptureUnsupported},
        {[&] { return cudaMemsetAsync(word, 1, 4, nullptr); }, cudaErrorStreamCaptureImplicit}};
    for (auto &[call, error] : forbidden) {
        cudaGraph_t graph;
        OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        EXPECT_EQ(call(), error);
        EXPECT_EQ(status_of(stream), cudaStreamCaptureStatusInvalidated);
        EXPECT_EQ(cudaMemsetAsync(word, 1, 4, stream), cudaErrorStreamCaptureInvalidated);
        EXPECT_EQ(cudaStreamEndCapture(stream, &graph), cudaErrorStreamCaptureInvalidated);
        EXPECT(!graph && read_word(word) == 0);
    }
}

CASE(relaxed_threads_may_allocate_during_a_capture)
{
    cudaStream_t stream = new_stream();
    cudaGraph_t graph = capture(stream, [] {
        in_another_thread([] {
            void *memory;
            cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
            OK(cudaThreadExchangeStreamCaptureMode(&mode));
            EXPECT_EQ(mode, cudaStreamCaptureModeGlobal);
            OK(cudaMalloc(&memory, 64));
            OK(cudaMallocHost(&memory, 64));
        });
    });
    EXPECT(graph);
}

CASE(nodes_are_built_read_back_and_updated)
{
    uint32_t *word = device_words(1), *result = pinned_words(1), value = 1;
    void *arguments[] = {&word, &value};
    cudaKernelNodeParams kernel = {(void *)fold_word, dim3(2), dim3(8), 0, arguments}, stored;
    cudaStream_t stream = new_stream();
    cudaGraph_t graph;
    cudaGraphNode_t fold, copy;
    cudaGraphExec_t executable;
    OK(cudaGraphCreate(&graph, 0));
    OK(cudaGraphAddKernelNode(&fold, graph, nullptr, 0, &kernel));
    OK(cudaGraphAddMemcpyNode1D(&copy, graph, &fold, 1, result, word, 4, cudaMemcpyDeviceToHost));
    value = 2;
    OK(cudaGraphKernelNodeGetParams(fold, &stored));
    EXPECT(stored.gridDim.x == 2 && stored.blockDim.x == 8);
    EXPECT(*(uint32_t **)stored.kernelParams[0] == word &&
           *(uint32_t *)stored.kernelParams[1] == 1);
    OK(cudaGraphInstantiate(&executable, graph, 0));
    OK(cudaGraphLaunch(executable, stream));
    OK(cudaGraphLaunch(executable, stream));
    OK(cudaGraphExecKernelNodeSetParams(executable, fold, &kernel));
    replay(executable, stream);
    EXPECT_EQ(*result, folded(folded(1, 1), 2));
}

CASE(an_update_takes_only_a_graph_of_the_same_form)
{
    uint32_t *word = device_words(1);
    cudaStream_t stream = new_stream();
    cudaGraphExecUpdateResultInfo info;
    auto folding = [&](int times, uint32_t value) {
        return capture(stream, [&] {
            while (times--)
                fold_word<<<1, 1, 0, stream>>>(word, value);
        });
    };
    cudaGraphExec_t executable = instantiate(folding(1, 3));
    OK(cudaGraphExecUpdate(executable, folding(1, 4), &info));
    EXPECT_EQ(cudaGraphExecUpdate(executable, folding(2, 5), &info),
              cudaErrorGraphExecUpdateFailure);
    EXPECT_EQ(info.result, cudaGraphExecUpdateErrorTopologyChanged);
    replay(executable, stream);
    EXPECT_EQ(read_word(word), 4);
}

CASE(an_event_that_a_graph_records_follows_each_replay)
{
    Gate gate;
    cudaStream_t stream = new_stream();
    cudaEvent_t event = new_event();
    cudaGraphExec_t executable = instantiate(capture(
        stream, [&] { OK(cudaEventRecordWithFlags(event, stream, cudaEventRecordExternal)); }));
    replay(executable, stream);
    OK(cudaEventQuery(event));
    gate.hold(stream);
    OK(cudaGraphLaunch(executable, stream));
    EXPECT_EQ(cudaEventQuery(event), cudaErrorNotReady);
    gate.open();
    OK(cudaEventSynchronize(event));
}
