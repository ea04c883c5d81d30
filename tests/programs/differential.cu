// `differential SEED STEPS` makes random driver calls from several threads, and prints their
// results and the hashes of the memory they leave. Every use of a buffer is ordered after the last
// one in a way that CUDA guarantees, so the output depends on the seed alone: it must be the same
// on a driver and through culvert. Two teams run at once, each with its own objects.
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include <shared_mutex>

#include "kernels_ptx.h"
#include "team.h"

#define CALL(...) call(#__VA_ARGS__, [&] { return __VA_ARGS__; })

constexpr int TEAMS = 2;
constexpr unsigned SIZE_BITS = 20; // of a buffer, in words
constexpr size_t OFFSET_IN_PAGE = 3000;

// One team's device-wide wait would break the other's capture, and only sometimes.
static std::shared_mutex no_capture;

enum Kind {
    DEVICE,
    POOLED,
    MANAGED,
    PINNED,
    REGISTERED,
    PAGEABLE,
    KIND_COUNT
};

struct Stream {
    CUstream handle = nullptr; // the first of a team's stays null: the legacy stream
    bool blocking = true;
};

struct Buffer {
    Kind kind = PAGEABLE;
    CUdeviceptr address = 0;
    size_t size = 0;
    Stream *last_user = nullptr; // null when all work on it is known to be done

    uint8_t *bytes() const
    {
        return (uint8_t *)address;
    }

    bool is_on_host() const
    {
        return kind >= PINNED;
    }
};

// Not from malloc: a sanitizer's heap has the same addresses in the worker, and kernels here use
// registered memory by its host address.
static CUdeviceptr map_unaligned(size_t size)
{
    void *pages = mmap(nullptr, OFFSET_IN_PAGE + size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return pages == MAP_FAILED ? 0 : (CUdeviceptr)pages + OFFSET_IN_PAGE;
}

static CUresult poll(const std::function<CUresult()> &query)
{
    CUresult result;
    while ((result = query()) == CUDA_ERROR_NOT_READY)
        std::this_thread::yield();
    return result;
}

class Player : public Team
{
  public:
    using Team::Team;

    void play(long steps)
    {
        static void (Player::*const moves[])() = {
            &Player::copy,          &Player::copy,         &Player::copy_rows,
            &Player::fill,          &Player::launch_add,   &Player::launch_folds,
            &Player::launch_folds,  &Player::launch_oddly, &Player::change_attribute,
            &Player::host_function, &Player::write_value,  &Player::inspect,
            &Player::inspect,       &Player::ask_pointer,  &Player::overrun,
            &Player::renew_buffer,  &Player::renew_stream, &Player::renew_event,
            &Player::replay_graph};
        {
            std::shared_lock<std::shared_mutex> lock(no_capture);
            set_up();
        }
        while (steps--) {
            auto move = any_of(moves);
            bool captures = move == &Player::replay_graph;
            captures ? no_capture.lock() : no_capture.lock_shared();
            (this->*move)();
            captures ? no_capture.unlock() : no_capture.unlock_shared();
        }
        std::shared_lock<std::shared_mutex> lock(no_capture);
        for (Buffer &buffer : buffers) {
            note_hash(buffer);
            release(buffer);
        }
    }

  private:
    CUfunction fold_word, add_to_each;
    Stream streams[4];
    CUevent events[3];
    Buffer buffers[8];

    void set_up()
    {
        CUmodule module;
        CALL(cuModuleLoadData(&module, KERNELS_PTX));
        CALL(cuModuleGetFunction(&fold_word, module, "fold_word"));
        CALL(cuModuleGetFunction(&add_to_each, module, "add_to_each"));
        for (size_t i = 1; i < std::size(streams); i++)
            create(streams[i]);
        for (CUevent &event : events)
            CALL(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
        allocate(buffers[0], DEVICE); // so that there always is one that kernels can use
        for (size_t i = 1; i < std::size(buffers); i++)
            allocate(buffers[i], Kind(below(KIND_COUNT)));
    }

    void create(Stream &stream)
    {
        stream.blocking = below(2);
        CALL(cuStreamCreate(&stream.handle, stream.blocking ? 0 : CU_STREAM_NON_BLOCKING));
    }

    void allocate(Buffer &buffer, Kind kind)
    {
        size_t size = sizeof(uint32_t) * (1 + random_size(&dice, SIZE_BITS));
        Stream &stream = any_of(streams);
        buffer = {kind, 0, size, &stream};
        if (kind == DEVICE)
            CALL(cuMemAlloc(&buffer.address, size));
        else if (kind == POOLED)
            CALL(cuMemAllocAsync(&buffer.address, size, stream.handle));
        else if (kind == MANAGED)
            CALL(cuMemAllocManaged(&buffer.address, size, CU_MEM_ATTACH_GLOBAL));
        else if (kind == PINNED)
            CALL(cuMemAllocHost((void **)&buffer.address, size));
        else
            buffer.address = map_unaligned(size);
        if (kind == REGISTERED)
            CALL(cuMemHostRegister(buffer.bytes(), size, CU_MEMHOSTREGISTER_DEVICEMAP));
        if (!buffer.address) {
            printf("%scannot allocate\n", transcript.c_str());
            exit(1);
        }
        if (kind >= MANAGED) {
            random_fill(&dice, buffer.bytes(), size);
            buffer.last_user = nullptr;
            return;
        }
        std::vector<uint8_t> first(size);
        random_fill(&dice, first.data(), size);
        CALL(cuMemcpyHtoDAsync(buffer.address, first.data(), size, stream.handle));
    }

    void release(Buffer &buffer)
    {
        if (buffer.kind == POOLED) {
            CUstream stream = use(buffer);
            CALL(cuMemFreeAsync(buffer.address, stream));
            return;
        }
        settle(buffer);
        if (buffer.kind == DEVICE || buffer.kind == MANAGED)
            CALL(cuMemFree(buffer.address));
        if (buffer.kind == PINNED)
            CALL(cuMemFreeHost(buffer.bytes()));
        if (buffer.kind == REGISTERED)
            CALL(cuMemHostUnregister(buffer.bytes()));
        if (buffer.kind >= REGISTERED)
            munmap(buffer.bytes() - OFFSET_IN_PAGE, OFFSET_IN_PAGE + buffer.size);
    }

    // Waits on the host for the buffer's last use.
    void settle(Buffer &buffer)
    {
        if (!buffer.last_user)
            return;
        CUstream stream = buffer.last_user->handle;
        CUevent event = any_of(events);
        uint64_t way = below(5);
        if (way >= 3)
            CALL(cuEventRecord(event, stream));
        if (way == 0)
            CALL(cuStreamSynchronize(stream));
        else if (way == 1)
            CALL(cuCtxSynchronize());
        else if (way == 2)
            call("cuStreamQuery", [&] { return poll([&] { return cuStreamQuery(stream); }); });
        else if (way == 3)
            CALL(cuEventSynchronize(event));
        else
            call("cuEventQuery", [&] { return poll([&] { return cuEventQuery(event); }); });
        buffer.last_user = nullptr;
    }

    // Orders the stream's next work after the buffer's last use.
    CUstream use(Buffer &buffer, Stream &stream)
    {
        Stream *last = buffer.last_user;
        bool implied = !last || last == &stream ||
                       (last->blocking && stream.blocking && (!last->handle || !stream.handle));
        if (!implied && below(4) == 0) {
            settle(buffer);
        } else if (!implied) {
            CUevent event = any_of(events);
            CALL(cuEventRecord(event, last->handle));
            CALL(cuStreamWaitEvent(stream.handle, event, 0));
        } else if (last && last != &stream) {
            // The implied order takes hold only with work, and the call to come may be refused.
            CUevent event = any_of(events);
            CALL(cuEventRecord(event, stream.handle));
        }
        buffer.last_user = &stream;
        return stream.handle;
    }

    CUstream use(Buffer &buffer)
    {
        return use(buffer, buffer.last_user && below(2) ? *buffer.last_user : any_of(streams));
    }

    Buffer &any_for_the_device()
    {
        Buffer &buffer = any_of(buffers);
        return buffer.kind == PAGEABLE ? buffers[0] : buffer;
    }

    CUdeviceptr any_word_of(const Buffer &buffer)
    {
        return buffer.address + sizeof(uint32_t) * below(buffer.size / sizeof(uint32_t));
    }

    std::pair<Buffer *, Buffer *> any_pair()
    {
        size_t first = below(std::size(buffers));
        size_t second = (first + 1 + below(std::size(buffers) - 1)) % std::size(buffers);
        Buffer &to = buffers[first], &from = buffers[second];
        // CUDA does not promise that a copy within the host follows its stream.
        if (to.is_on_host() && from.is_on_host()) {
            settle(to);
            settle(from);
        }
        return {&to, &from};
    }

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
        if (buffer.kind != PINNED && buffer.kind != REGISTERED)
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

    void note_hash(Buffer &buffer)
    {
        std::vector<uint8_t> copy(buffer.size);
        if (buffer.kind < MANAGED) {
            CUstream stream = use(buffer);
            CALL(cuMemcpyDtoHAsync(copy.data(), buffer.address, buffer.size, stream));
        } else {
            settle(buffer);
            memcpy(copy.data(), buffer.bytes(), buffer.size);
        }
        uint64_t hash = 0;
        for (size_t at = 0; at < copy.size(); at += sizeof(uint32_t))
            hash = (hash ^ *(uint32_t *)&copy[at]) * 0x100000001b3;
        note("hash of buffer " + std::to_string(&buffer - buffers) + ", kind " +
                 std::to_string(buffer.kind),
             hash);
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
        note_hash(buffer);
        release(buffer);
        allocate(buffer, &buffer == buffers ? DEVICE : Kind(below(KIND_COUNT)));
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
        CUstream recorder;
        CUgraph graph = nullptr;
        CUgraphExec executable = nullptr;
        CUdeviceptr word = any_word_of(buffer);
        CALL(cuStreamCreate(&recorder, CU_STREAM_NON_BLOCKING));
        CALL(cuStreamBeginCapture(recorder, CU_STREAM_CAPTURE_MODE_RELAXED));
        CALL(cuMemsetD32Async(word, 9, 1, recorder));
        CALL(fold_burst(buffer.address, 3, recorder));
        CALL(cuStreamEndCapture(recorder, &graph));
        CALL(cuStreamDestroy(recorder));
        CALL(cuGraphInstantiate(&executable, graph, 0));
        CALL(cuGraphDestroy(graph));
        for (uint64_t replays = 1 + below(3); replays; replays--) {
            CUstream stream = use(buffer);
            CALL(cuGraphLaunch(executable, stream));
        }
        CALL(cuGraphExecDestroy(executable));
    }
};

int main(int argc, char **argv)
{
    CUcontext context;
    if (argc != 3) {
        fprintf(stderr, "usage: %s SEED STEPS\n", argv[0]);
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
            Player player(context, strtoull(argv[1], nullptr, 10) * TEAMS + team);
            player.play(atol(argv[2]));
            transcripts[team] = player.transcript;
        });
    for (int team = 0; team < TEAMS; team++) {
        directors[team].join();
        printf("team %d\n%s", team, transcripts[team].c_str());
    }
}
