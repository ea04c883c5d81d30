// A team's streams, events, buffers and graphs, and the ways to order the uses of a buffer.
#pragma once
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels_ptx.h"
#include "team.h"

#define CALL(...) call(#__VA_ARGS__, [&] { return __VA_ARGS__; })

constexpr unsigned SIZE_BITS = 20; // of a buffer, in words
constexpr size_t OFFSET_IN_PAGE = 3000;

enum Kind {
    DEVICE,
    POOLED,
    MANAGED,
    PINNED,
    REGISTERED,
    REGISTERED_FOR_COPIES, // without the flag that tells of kernels
    REGISTERED_SHARED,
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

    bool is_registered() const
    {
        return kind >= REGISTERED && kind < PAGEABLE;
    }
};

// Not from malloc: a sanitizer's heap has the same addresses in the worker, and kernels here use
// registered memory by its host address.
static CUdeviceptr map_unaligned(size_t size, int sharing)
{
    void *pages = mmap(nullptr, OFFSET_IN_PAGE + size, PROT_READ | PROT_WRITE,
                       sharing | MAP_ANONYMOUS, -1, 0);
    return pages == MAP_FAILED ? 0 : (CUdeviceptr)pages + OFFSET_IN_PAGE;
}

static CUresult poll(const std::function<CUresult()> &query)
{
    CUresult result;
    while ((result = query()) == CUDA_ERROR_NOT_READY)
        std::this_thread::yield();
    return result;
}

// It lasts until it is replaced, or until one of its buffers is released.
struct Graph {
    CUgraphExec executable = nullptr;
    Buffer *to = nullptr, *from = nullptr;
};

class Player : public Team
{
  public:
    using Team::Team;

  protected:
    CUfunction fold_word, add_to_each, store_through_link, await_word;
    Stream streams[4];
    CUevent events[3];
    Buffer buffers[8];
    Graph graphs[3];
    bool is_capturing = false;

    void set_up()
    {
        CUmodule module;
        CALL(cuModuleLoadData(&module, KERNELS_PTX));
        CALL(cuModuleGetFunction(&fold_word, module, "fold_word"));
        CALL(cuModuleGetFunction(&add_to_each, module, "add_to_each"));
        CALL(cuModuleGetFunction(&await_word, module, "await_word"));
        CALL(cuModuleGetFunction(&store_through_link, module, "store_through_link"));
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
            buffer.address =
                map_unaligned(size, kind == REGISTERED_SHARED ? MAP_SHARED : MAP_PRIVATE);
        if (buffer.is_registered())
            CALL(cuMemHostRegister(buffer.bytes(), size,
                                   kind == REGISTERED ? CU_MEMHOSTREGISTER_DEVICEMAP : 0));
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
        for (Graph &graph : graphs)
            if (graph.to == &buffer || graph.from == &buffer)
                destroy(graph);
        if (buffer.kind == POOLED) {
            CUstream stream = use(buffer);
            CALL(cuMemFreeAsync(buffer.address, stream));
            return;
        }
        if (buffer.kind == PAGEABLE || below(2)) // for the other kinds the driver waits
            settle(buffer);
        if (buffer.kind == DEVICE || buffer.kind == MANAGED)
            CALL(cuMemFree(buffer.address));
        if (buffer.kind == PINNED)
            CALL(cuMemFreeHost(buffer.bytes()));
        if (buffer.is_registered())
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
        if (way == 0 || (way == 1 && is_capturing))
            CALL(cuStreamSynchronize(stream));
        else if (way == 1)
            CALL(cuCtxSynchronize());
        else if (way == 2)
            call("cuStreamQuery", [&] { return poll([&] { return cuStreamQuery(stream); }); });
        else if (way == 3)
            CALL(cuEventSynchronize(event));
        else
            call("cuEventQuery", [&] { return poll([&] { return cuEventQuery(event); }); });
        if (!buffer.last_user->blocking && way <= 2) // else the other team may have given it more
            CALL(cuStreamQuery(stream));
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

    void destroy(Graph &graph)
    {
        if (graph.executable)
            CALL(cuGraphExecDestroy(graph.executable));
        graph = {};
    }
};
