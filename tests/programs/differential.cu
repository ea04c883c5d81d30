// `differential SEED STEPS [MOVE...]` makes random driver calls from several threads, and prints
// their results and the hashes of the memory they leave. Every use of a buffer is ordered after the
// last one in a way that CUDA guarantees, so the output depends on the seed alone: it must be the
// same on a driver and through culvert. Two teams run at once, each with its own objects. Naming
// moves leaves the others out.
#include <algorithm>
#include <shared_mutex>

#include "player.h"

#define MOVE(name, is_alone)                                                                       \
    {                                                                                              \
#name, &Moves::name, is_alone                                                              \
    }

constexpr int TEAMS = 2;
constexpr useconds_t SLOW_US = 2000;

// One team's device-wide wait would break the other's capture or wait for its gate, and only
// sometimes.
static std::shared_mutex device;

class Moves : public Player
{
  public:
    using Player::Player;

    void play(long steps, const std::vector<std::string> &chosen)
    {
        static const Move all[] = {MOVE(copy, false),
                                   MOVE(copy, false),
                                   MOVE(copy_rows, false),
                                   MOVE(fill, false),
                                   MOVE(launch_add, false),
                                   MOVE(launch_folds, false),
                                   MOVE(launch_folds, false),
                                   MOVE(launch_oddly, false),
                                   MOVE(change_attribute, false),
                                   MOVE(host_function, false),
                                   MOVE(write_value, false),
                                   MOVE(inspect, false),
                                   MOVE(inspect, false),
                                   MOVE(ask_pointer, false),
                                   MOVE(overrun, false),
                                   MOVE(renew_buffer, false),
                                   MOVE(use_scratch, false),
                                   MOVE(use_scratch, false),
                                   MOVE(renew_stream, false),
                                   MOVE(renew_event, false),
                                   MOVE(replay_graph, true),
                                   MOVE(poll_flag, false),
                                   MOVE(follow_pointer, false),
                                   MOVE(upload_slowly, false),
                                   MOVE(launch_graph, false),
                                   MOVE(launch_graph, false),
                                   MOVE(renew_graph, true),
                                   MOVE(recapture, true),
                                   MOVE(recapture, true),
                                   MOVE(capture_a_chain, true),
                                   MOVE(use_a_library, true),
                                   MOVE(move_a_copy_node, false),
                                   MOVE(work_beside_a_capture, true),
                                   MOVE(fill_behind_a_gate, true)};
        for (const Move &move : all)
            if (chosen.empty() || std::count(chosen.begin(), chosen.end(), move.name))
                moves.push_back(move);
        {
            std::shared_lock<std::shared_mutex> lock(device);
            set_up();
            CALL(cuMemAllocHost((void **)&flag, sizeof *flag));
            *flag = 0;
        }
        while (steps-- && !moves.empty()) {
            Move move = moves[below(moves.size())];
            move.is_alone ? device.lock() : device.lock_shared();
            (this->*move.make)();
            move.is_alone ? device.unlock() : device.unlock_shared();
        }
        std::shared_lock<std::shared_mutex> lock(device);
        for (Buffer &buffer : buffers) {
            note_hash(buffer);
            release(buffer);
        }
    }

  private:
    struct Move {
        const char *name;
        void (Moves::*make)();
        bool is_alone;
    };

    std::vector<Move> moves;
    uint32_t *flag;
    uint32_t flag_value = 0;

    void copy()
    {
        auto [to, from] = any_pair();
        size_t most = std::min(to->size, from->size);
        size_t size = below(2) ? most : 1 + below(most);
        CUdeviceptr target = to->address + below(to->size - size + 1);
        CUdeviceptr source = from->address + below(from->size - size + 1);
        bool blocking = below(4) == 0, typed = below(2);
        Stream &user = blocking ? streams[0] : any_of(streams);
        use(*to, user);
        CUstream stream = use(*from, user);
        if (blocking)
            CALL(cuMemcpy(target, source, size));
        else if (typed && from->is_on_host() && !to->is_on_host())
            CALL(cuMemcpyHtoDAsync(target, (void *)source, size, stream));
        else if (typed && to->is_on_host() && !from->is_on_host())
            CALL(cuMemcpyDtoHAsync((void *)target, source, size, stream));
        else
            CALL(cuMemcpyAsync(target, source, size, stream));
    }

    void copy_rows()
    {
        auto [to, from] = any_pair();
        size_t most = std::min(to->size, from->size);
        CUDA_MEMCPY2D rows = {};
        rows.WidthInBytes = 1 + below(std::min<size_t>(most, 3000));
        rows.srcPitch = rows.WidthInBytes + below(50);
        rows.dstPitch = rows.WidthInBytes + below(50);
        rows.Height = 1 + below(std::max<size_t>(1, most / std::max(rows.srcPitch, rows.dstPitch)));
        rows.srcMemoryType = from->is_on_host() ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
        rows.dstMemoryType = to->is_on_host() ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
        rows.srcHost = (void *)(rows.srcDevice = from->address);
        rows.dstHost = (void *)(rows.dstDevice = to->address);
        Stream &user = any_of(streams);
        use(*to, user);
        CUstream stream = use(*from, user);
        CALL(cuMemcpy2DAsync(&rows, stream));
    }

    void fill()
    {
        Buffer &buffer = any_for_the_device();
        CUstream stream = use(buffer);
        CUdeviceptr start = any_word_of(buffer);
        size_t words = 1 + below((buffer.address + buffer.size - start) / sizeof(uint32_t));
        uint32_t value = random_word(&dice);
        uint64_t width = below(3);
        if (width == 0)
            CALL(cuMemsetD8Async(start + 1, value, words, stream));
        else if (width == 1)
            CALL(cuMemsetD16Async(start + 2, value, words, stream));
        else
            CALL(cuMemsetD32Async(start, value, words, stream));
    }

    void launch_add()
    {
        Buffer &buffer = any_for_the_device();
        CUstream stream = use(buffer);
        uint32_t count = buffer.size / sizeof(uint32_t), amount = random_word(&dice);
        unsigned block = 32 << below(6), grid = 1 + below(count / block + 2);
        void *arguments[] = {&buffer.address, &count, &amount};
        CALL(cuLaunchKernel(add_to_each, grid, 1, 1, block, 1, 1, 0, stream, arguments, nullptr));
    }

    // Long enough for some to be still queued when another thread makes the next call.
    CUresult fold_burst(CUdeviceptr word, uint32_t count, CUstream stream)
    {
        CUresult result = CUDA_SUCCESS;
        void *arguments[] = {&word, &count};
        for (; count && !result; count--)
            result = cuLaunchKernel(fold_word, 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr);
        return result;
    }

    void launch_folds()
    {
        Buffer &buffer = any_for_the_device();
        CUstream stream = use(buffer);
        uint32_t count = 1 + random_size(&dice, 7);
        CALL(fold_burst(buffer.address, count, stream));
    }

    void launch_oddly()
    {
        static const unsigned heights[] = {1, 1, 1, 3, 0, 65536}, widths[] = {1, 64, 1024, 1025};
        static const unsigned shared_sizes[] = {0, 0, 40 << 10, 56 << 10};
        Buffer &buffer = any_for_the_device();
        CUstream stream = use(buffer);
        unsigned height = any_of(heights), width = any_of(widths), shared = any_of(shared_sizes);
        void *arguments[] = {&buffer.address, &width};
        CALL(cuLaunchKernel(fold_word, 1, height, 1, width, 1, 1, shared, stream, arguments,
                            nullptr));
    }

    void change_attribute()
    {
        static const int limits[] = {0, 48 << 10, 60 << 10, 1 << 20};
        auto which = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        int limit = any_of(limits), blocks = -1;
        CALL(cuFuncSetAttribute(fold_word, which, limit));
        CALL(cuFuncGetAttribute(&limit, which, fold_word));
        CALL(cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, fold_word, 64, 56 << 10));
        note("limit", limit);
        note("blocks", blocks);
    }

    void host_function()
    {
        Buffer &buffer = any_of(buffers);
        if (buffer.kind != PINNED && !buffer.is_registered())
            return;
        CUstream stream = use(buffer);
        CUhostFn scramble = [](void *word) { *(uint32_t *)word = *(uint32_t *)word * 3 + 1; };
        CALL(cuLaunchHostFunc(stream, scramble, buffer.bytes()));
    }

    void write_value()
    {
        Buffer &buffer = any_of(buffers);
        if (buffer.kind != DEVICE && buffer.kind != PINNED)
            return;
        CUstream stream = use(buffer);
        CUdeviceptr word = any_word_of(buffer);
        uint32_t value = random_word(&dice);
        CALL(cuStreamWriteValue32(stream, word, value, CU_STREAM_WRITE_VALUE_DEFAULT));
    }

    void inspect()
    {
        Buffer &buffer = any_of(buffers);
        note_hash(buffer);
        if (buffer.kind >= MANAGED)
            *(uint32_t *)any_word_of(buffer) ^= buffer.bytes()[0] + 1;
    }

    void ask_pointer()
    {
        static const CUpointer_attribute questions[] = {
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
        CUdeviceptr word = any_word_of(any_of(buffers));
        CUpointer_attribute question = any_of(questions);
        uint64_t answer = 0;
        CALL(cuPointerGetAttribute(&answer, question, word));
        note("attribute " + std::to_string(question), answer);
    }

    void overrun()
    {
        Buffer &buffer = buffers[0];
        CUstream stream = use(buffer);
        std::vector<uint8_t> host(buffer.size + (4 << 20)); // past any rounding of the allocation
        uint64_t way = below(4);
        if (way == 0)
            CALL(cuMemcpyHtoDAsync(buffer.address, host.data(), host.size(), stream));
        else if (way == 1)
            CALL(cuMemsetD8Async(buffer.address, 1, host.size(), stream));
        else if (way == 2)
            CALL(cuMemsetD32Async(buffer.address + 1, 1, 1, stream));
        else
            CALL(cuMemFree(buffer.address + 2));
    }

    void renew_buffer()
    {
        Buffer &buffer = any_of(buffers);
        if (below(2))
            note_hash(buffer);
        release(buffer);
        allocate(buffer, &buffer == buffers ? DEVICE : Kind(below(KIND_COUNT)));
    }

    // A few sizes recur, so freed blocks come back. Each carries a buffer's bytes there and back.
    void use_scratch()
    {
        size_t size = std::min<size_t>(buffers[0].size, 256 << below(3));
        bool is_pooled = below(2);
        for (uint64_t rounds = 1 + below(4); rounds; rounds--) {
            CUdeviceptr block = 0;
            CUstream stream = use(buffers[0]);
            CALL(is_pooled ? cuMemAllocAsync(&block, size, stream) : cuMemAlloc(&block, size));
            CALL(cuMemcpyDtoDAsync(block, buffers[0].address, size, stream));
            CALL(fold_burst(block, 1 + below(3), stream));
            CALL(cuMemcpyDtoDAsync(buffers[0].address, block, size, stream));
            CALL(is_pooled ? cuMemFreeAsync(block, stream) : cuMemFree(block));
        }
    }

    // The old stream may still be busy.
    void renew_stream()
    {
        Stream &stream = streams[1 + below(std::size(streams) - 1)];
        for (Buffer &buffer : buffers)
            if (buffer.last_user == &stream)
                use(buffer, streams[0]);
        CALL(cuStreamDestroy(stream.handle));
        create(stream);
    }

    void renew_event()
    {
        CUevent &event = any_of(events);
        CALL(cuEventDestroy(event));
        CALL(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
        CALL(cuEventQuery(event));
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

    // As cuBLAS prepares a kernel, in any order and with values that may be refused.
    void use_a_library()
    {
        static const int limits[] = {0, 60 << 10, 60 << 10, 1 << 20, -1};
        static const CUfunction_attribute attributes[] = {
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
            CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT};
        Buffer &buffer = any_for_the_device();
        CUlibrary library;
        CUkernel kernel;
        CALL(cuLibraryLoadData(&library, KERNELS_PTX, nullptr, nullptr, 0, nullptr, nullptr, 0));
        CALL(cuLibraryGetKernel(&kernel, library, "fold_word"));
        for (uint64_t steps = below(6); steps; steps--) {
            size_t which = below(3);
            int value = which == 2 ? 50 * below(4) : which ? below(2) : any_of(limits);
            if (below(2))
                CALL(cuKernelSetAttribute(attributes[which], value, kernel, 0));
            CALL(cuKernelGetAttribute(&value, any_of(attributes), kernel, 0));
            note("attribute", value);
        }
        CUstream stream = use(buffer);
        unsigned shared = below(2) ? 56 << 10 : 0;
        void *arguments[] = {&buffer.address, &shared};
        CALL(cuLaunchKernel((CUfunction)kernel, 1, 1, 1, 1, 1, 1, shared, stream, arguments,
                            nullptr));
        CALL(cuCtxSynchronize());
        CALL(cuLibraryUnload(library));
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

    // The host reads the buffer once it has seen a flag, with no call in between.
    void poll_flag()
    {
        Buffer &buffer = any_for_the_device();
        if (buffer.kind < MANAGED)
            return;
        CUstream stream = use(buffer);
        uint32_t count = buffer.size / sizeof(uint32_t), amount = 0x01010101;
        void *arguments[] = {&buffer.address, &count, &amount};
        use(buffers[0], *buffer.last_user);
        if (below(2))
            CALL(cuLaunchKernel(add_to_each, count / 256 + 1, 1, 1, 256, 1, 1, 0, stream, arguments,
                                nullptr));
        else
            CALL(cuMemcpyAsync(buffer.address, buffers[0].address,
                               std::min(buffer.size, buffers[0].size), stream));
        if (CALL(cuStreamWriteValue32(stream, (CUdeviceptr)flag, ++flag_value, 0)))
            return;
        while (__atomic_load_n(flag, __ATOMIC_ACQUIRE) != flag_value)
            std::this_thread::yield();
        buffer.last_user = nullptr;
        note_hash(buffer);
    }

    // A kernel finds one buffer's address in another.
    void follow_pointer()
    {
        auto [target, table] = any_pair();
        if (target->kind == PAGEABLE || table->kind == PAGEABLE || table->size < sizeof(void *))
            return;
        CUdeviceptr word = any_word_of(*target);
        CUdeviceptr link = table->address + sizeof word * below(table->size / sizeof word);
        Stream &user = any_of(streams);
        if (table->kind >= MANAGED) {
            settle(*table);
            *(CUdeviceptr *)link = word;
        }
        use(*target, user);
        CUstream stream = use(*table, user);
        if (table->kind < MANAGED)
            CALL(cuMemcpyHtoDAsync(link, &word, sizeof word, stream));
        uint32_t value = random_word(&dice);
        void *arguments[] = {&link, &value};
        CALL(cuLaunchKernel(store_through_link, 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr));
        CALL(cuMemsetD32Async(link, 0, 2, stream)); // an address would differ between runs
    }

    void upload_slowly()
    {
        Buffer &source = any_for_the_device();
        if (!source.is_on_host())
            return;
        use(buffers[0]);
        CUstream stream = use(source, *buffers[0].last_user);
        CUhostFn raise = [](void *word) { usleep(SLOW_US), ++*(uint32_t *)word; };
        CALL(cuLaunchHostFunc(stream, raise, source.bytes()));
        CALL(cuMemcpyHtoDAsync(buffers[0].address, source.bytes(),
                               std::min(source.size, buffers[0].size), stream));
    }

    // The source is written after its upload has been queued, and then another stream opens a gate.
    void fill_behind_a_gate()
    {
        Buffer &source = any_for_the_device();
        if (!source.is_on_host())
            return;
        CUstream held, opener;
        CUdeviceptr gate;
        settle(source);
        settle(buffers[0]);
        CALL(cuMemAlloc(&gate, sizeof(uint32_t)));
        CALL(cuStreamCreate(&held, CU_STREAM_NON_BLOCKING));
        CALL(cuStreamCreate(&opener, CU_STREAM_NON_BLOCKING));
        CALL(cuMemsetD32Async(gate, 0, 1, held));
        CALL(cuStreamSynchronize(held));
        uint32_t open = 1;
        void *arguments[] = {&gate, &open};
        CALL(cuLaunchKernel(await_word, 1, 1, 1, 1, 1, 1, 0, held, arguments, nullptr));
        CALL(cuMemcpyHtoDAsync(buffers[0].address, source.bytes(),
                               std::min(source.size, buffers[0].size), held));
        usleep(SLOW_US);
        *(uint32_t *)source.bytes() = random_word(&dice);
        CALL(cuStreamWriteValue32(opener, gate, open, 0));
        CALL(cuStreamSynchronize(held));
        CALL(cuStreamDestroy(held));
        CALL(cuStreamDestroy(opener));
        CALL(cuMemFree(gate));
        note_hash(buffers[0]);
    }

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

    void work_beside_a_capture()
    {
        CUgraphExec unused = capture([&](CUstream) {
            for (uint64_t count = 1 + below(6); count; count--)
                if (Move move = moves[below(moves.size())]; !move.is_alone)
                    (this->*move.make)();
        });
        CALL(cuGraphExecDestroy(unused));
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

int main(int argc, char **argv)
{
    CUcontext context;
    if (argc < 3) {
        fprintf(stderr, "usage: %s SEED STEPS [MOVE...]\n", argv[0]);
        return 2;
    }
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0)) {
        fprintf(stderr, "there is no device to use\n");
        return 1;
    }
    std::string transcripts[TEAMS];
    std::vector<std::thread> directors;
    for (int team = 0; team < TEAMS; team++)
        directors.emplace_back([&, team] {
            Moves player(context, strtoull(argv[1], nullptr, 10) * TEAMS + team);
            player.play(atol(argv[2]), {argv + 3, argv + argc});
            transcripts[team] = player.transcript;
        });
    for (int team = 0; team < TEAMS; team++) {
        directors[team].join();
        printf("team %d\n%s", team, transcripts[team].c_str());
    }
}
