// The differential test's moves that capture, update and launch graphs.
#pragma once
#include "stream_moves.h"

class GraphMoves : public StreamMoves
{
  public:
    using StreamMoves::StreamMoves;

  protected:
    CUgraphExec capture(const std::function<void(CUstream)> &work)
    {
        CUstream recorder;
        CUgraph graph = nullptr;
        CUgraphExec executable = nullptr;
        CALL(cuStreamCreate(&recorder, CU_STREAM_NON_BLOCKING));
        CALL(cuStreamBeginCapture(recorder, CU_STREAM_CAPTURE_MODE_RELAXED));
        is_capturing = true;
        work(recorder);
        is_capturing = false;
        CALL(cuStreamEndCapture(recorder, &graph));
        CALL(cuStreamDestroy(recorder));
        CALL(cuGraphInstantiate(&executable, graph, 0));
        CALL(cuGraphDestroy(graph));
        return executable;
    }

    void replay_graph()
    {
        Buffer &buffer = any_for_the_device();
        CUdeviceptr word = any_word_of(buffer);
        CUgraphExec executable = capture([&](CUstream recorder) {
            CALL(cuMemsetD32Async(word, 9, 1, recorder));
            CALL(fold_burst(buffer.address, 3, recorder));
        });
        for (uint64_t replays = 1 + below(3); replays; replays--) {
            CUstream stream = use(buffer);
            CALL(cuGraphLaunch(executable, stream));
        }
        CALL(cuGraphExecDestroy(executable));
    }

    // As an engine does for each step. Some captures differ in form, and some are spoilt.
    void recapture()
    {
        Buffer &buffer = any_for_the_device();
        CUstream recorder, side;
        CUevent event;
        CUgraphExec executable = nullptr;
        CALL(cuStreamCreate(&recorder, CU_STREAM_NON_BLOCKING));
        CALL(cuStreamCreate(&side, CU_STREAM_NON_BLOCKING));
        CALL(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
        int recording_member = below(2) ? ANY_MEMBER : 0;
        for (uint64_t rounds = 2 + below(5); rounds; rounds--) {
            uint64_t oddity = below(12);
            CUstreamCaptureStatus status;
            CUgraph graph = nullptr;
            CUgraphExecUpdateResultInfo verdict = {};
            size_t count = 0;
            next_member = recording_member;
            CALL(cuStreamBeginCapture(recorder, CU_STREAM_CAPTURE_MODE_RELAXED));
            CALL(fold_burst(buffer.address, oddity == 0 ? 3 : 2, recorder));
            CALL(cuEventRecord(event, recorder));
            CALL(cuStreamWaitEvent(side, event, 0));
            if (oddity == 1)
                CALL(cuStreamQuery(side));
            CALL(fold_burst(buffer.address, 1, side));
            const CUgraphNode *last_nodes = nullptr;
            if (oddity >= 8)
                CALL(cuStreamGetCaptureInfo(side, &status, nullptr, nullptr, &last_nodes, nullptr,
                                            &count));
            CUgraphNode last_node = count ? *last_nodes : nullptr;
            CALL(cuStreamIsCapturing(side, &status));
            note("status", status);
            CALL(cuEventRecord(event, side));
            if (oddity != 2)
                CALL(cuStreamWaitEvent(recorder, event, 0));
            next_member = recording_member;
            CALL(cuStreamEndCapture(recorder, &graph));
            if (!graph)
                continue;
            CALL(cuGraphGetNodes(graph, nullptr, &count));
            if (last_node) {
                std::vector<CUgraphNode> nodes(count);
                CALL(cuGraphGetNodes(graph, nodes.data(), &count));
                note("place", std::find(nodes.begin(), nodes.end(), last_node) - nodes.begin());
            }
            CALL(executable ? cuGraphExecUpdate(executable, graph, &verdict)
                            : cuGraphInstantiate(&executable, graph, 0));
            note("nodes", count);
            note("verdict", verdict.result);
            CALL(cuGraphDestroy(graph));
            CUstream stream = use(buffer);
            CALL(cuGraphLaunch(executable, stream));
        }
        if (executable)
            CALL(cuGraphExecDestroy(executable));
        CALL(cuEventDestroy(event));
        CALL(cuStreamDestroy(side));
        CALL(cuStreamDestroy(recorder));
    }

    // As PyTorch does, with a wait for the context after it. Some are spoilt.
    void capture_a_chain()
    {
        Buffer &buffer = any_for_the_device();
        CUstream recorder;
        CUstreamCaptureStatus status;
        cuuint64_t ids[2] = {};
        CUgraph graph = nullptr;
        CUgraphExec executable;
        size_t count;
        uint32_t length = below(6);
        CALL(cuStreamCreate(&recorder, CU_STREAM_NON_BLOCKING));
        next_member = 0;
        CALL(cuStreamBeginCapture(recorder, CU_STREAM_CAPTURE_MODE_RELAXED));
        CALL(cuStreamGetCaptureInfo(recorder, &status, ids, nullptr, nullptr, nullptr, nullptr));
        CALL(fold_burst(buffer.address, length, recorder));
        CALL(cuStreamGetCaptureInfo(recorder, &status, ids + 1, below(2) ? &graph : nullptr,
                                    nullptr, nullptr, nullptr));
        note("same id", ids[0] == ids[1]);
        if (below(8) == 0)
            CALL(cuStreamQuery(recorder));
        graph = nullptr;
        next_member = 0;
        CALL(cuStreamEndCapture(recorder, &graph));
        CALL(cuStreamDestroy(recorder));
        if (!graph)
            return;
        CALL(cuGraphGetNodes(graph, nullptr, &count));
        note("nodes", count);
        CALL(cuGraphInstantiate(&executable, graph, 0));
        CALL(cuCtxSynchronize());
        for (Buffer &each : buffers)
            if (each.kind >= MANAGED)
                note("first byte", each.bytes()[0]);
        CUstream stream = use(buffer);
        CALL(cuGraphLaunch(executable, stream));
        CALL(cuGraphExecDestroy(executable));
        CALL(cuGraphDestroy(graph));
    }

    // As a loop of JAX's does. Now and then the copy runs past its buffer.
    void move_a_copy_node()
    {
        Buffer &buffer = buffers[0];
        CUcontext context;
        CUgraph graph;
        CUgraphNode node;
        CUgraphExec executable;
        CUDA_MEMCPY3D copy = {};
        copy.srcMemoryType = copy.dstMemoryType = CU_MEMORYTYPE_DEVICE;
        copy.srcDevice = copy.dstDevice = buffer.address;
        copy.WidthInBytes = sizeof(uint32_t);
        copy.Height = copy.Depth = 1;
        CALL(cuCtxGetCurrent(&context));
        CALL(cuGraphCreate(&graph, 0));
        CALL(cuGraphAddMemcpyNode(&node, graph, nullptr, 0, &copy, context));
        CALL(cuGraphInstantiate(&executable, graph, 0));
        for (uint64_t steps = 1 + below(12); steps; steps--) {
            copy.srcDevice = any_word_of(buffer);
            copy.dstDevice = any_word_of(buffer);
            copy.WidthInBytes = below(8) ? sizeof(uint32_t) : buffer.size + (4 << 20);
            CALL(cuGraphExecMemcpyNodeSetParams(executable, node, &copy, context));
            CUstream stream = use(buffer);
            CALL(cuGraphLaunch(executable, stream));
        }
        CALL(cuGraphExecDestroy(executable));
        CALL(cuGraphDestroy(graph));
    }

    // The old graph may still be running.
    void renew_graph()
    {
        Graph &graph = any_of(graphs);
        destroy(graph);
        Buffer *ends[] = {buffers, buffers + 1 + below(std::size(buffers) - 1)};
        bool uploads = below(2), has_function = ends[1]->is_on_host() && below(2);
        size_t size = 1 + below(std::min(ends[0]->size, ends[1]->size));
        graph.to = ends[!uploads];
        graph.from = ends[uploads];
        graph.executable = capture([&](CUstream recorder) {
            CUhostFn raise = [](void *word) { ++*(uint32_t *)word; };
            if (has_function)
                CALL(cuLaunchHostFunc(recorder, raise, ends[1]->bytes()));
            CALL(cuMemcpyAsync(graph.to->address, graph.from->address, size, recorder));
        });
    }

    // A plain copy uses pageable memory at once, so it could not be ordered after the graph.
    void launch_graph()
    {
        Graph &graph = any_of(graphs);
        if (!graph.executable)
            return;
        use(*graph.to);
        CUstream stream = use(*graph.from, *graph.to->last_user);
        CALL(cuGraphLaunch(graph.executable, stream));
        for (Buffer *buffer : {graph.to, graph.from})
            if (buffer->kind == PAGEABLE)
                settle(*buffer);
    }
};
