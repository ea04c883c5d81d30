// The differential test's moves that need no graph: copies, launches, waits and renewals.
#pragma once
#include <algorithm>

#include "player.h"

constexpr useconds_t SLOW_US = 2000;

class StreamMoves : public Player
{
  public:
    using Player::Player;

  protected:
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
};
