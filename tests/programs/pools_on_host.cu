// Pools of host memory. The simulator has none, so these are actors that test_host_memory.py runs
// through culvert. They use the Channel of processes.cu.
#include <fcntl.h>

#include "../random.h"
#include "cases.h"

static cudaMemPool_t new_host_pool(bool is_shareable = false, size_t max_size = 0)
{
    cudaMemPoolProps properties = {cudaMemAllocationTypePinned};
    properties.location = {is_shareable ? cudaMemLocationTypeHostNuma : cudaMemLocationTypeHost, 0};
    properties.handleTypes =
        is_shareable ? cudaMemHandleTypePosixFileDescriptor : cudaMemHandleTypeNone;
    properties.maxSize = max_size;
    cudaMemAccessDesc grant = {{cudaMemLocationTypeDevice, 0}, cudaMemAccessFlagsProtReadWrite};
    cudaMemPool_t pool;
    OK(cudaMemPoolCreate(&pool, &properties));
    OK(cudaMemPoolSetAccess(pool, &grant, 1));
    return pool;
}

static uint32_t *words_from(cudaMemPool_t pool, size_t size, cudaStream_t stream = nullptr)
{
    uint32_t *words;
    OK(cudaMallocFromPoolAsync(&words, size, pool, stream));
    return words;
}

static uint64_t host_figure(cudaMemPool_t pool, cudaMemPoolAttr which)
{
    uint64_t figure;
    OK(cudaMemPoolGetAttribute(pool, which, &figure));
    return figure;
}

ACTOR(host_pool_memory_is_reached_by_the_cpu_kernels_and_copies)
{
    cudaMemPool_t pool = new_host_pool(), owner;
    cudaStream_t stream = new_stream();
    cudaPointerAttributes facts;
    for (size_t size : {size_t{8}, 3 * MIB}) {
        uint32_t *words = words_from(pool, size, stream), *device = device_words(1);
        size_t last = size / sizeof *words - 1;
        OK(cudaStreamSynchronize(stream));
        words[last] = 5;
        fold_word<<<1, 1, 0, stream>>>(words + last, 1);
        OK(cudaMemcpyAsync(device, words + last, sizeof *words, cudaMemcpyDefault, stream));
        OK(cudaStreamSynchronize(stream));
        EXPECT(words[last] == folded(5, 1) && read_word(device) == folded(5, 1));
        OK(cudaPointerGetAttributes(&facts, words));
        EXPECT(facts.type == cudaMemoryTypeHost && facts.hostPointer == words);
        OK(cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, (CUdeviceptr)words));
        EXPECT(owner == pool);
        EXPECT_EQ(cudaFreeHost(words), cudaErrorInvalidValue);
        OK(cudaFree(words));
        EXPECT_EQ(cudaFreeAsync(words, stream), cudaErrorInvalidValue);
    }
}

ACTOR(host_pool_keeps_what_its_threshold_says_and_counts_it)
{
    cudaMemPool_t pool = new_host_pool(false, 8 * MIB);
    cudaStream_t stream = new_stream();
    uint64_t threshold = 2 * MIB;
    uint32_t *refused;
    OK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));
    uint32_t *blocks[] = {words_from(pool, 2 * MIB, stream), words_from(pool, 4 * MIB, stream)};
    EXPECT_EQ(host_figure(pool, cudaMemPoolAttrUsedMemCurrent), 6 * MIB);
    EXPECT_EQ(cudaMallocFromPoolAsync(&refused, 4 * MIB, pool, stream), cudaErrorMemoryAllocation);
    for (uint32_t *block : blocks)
        OK(cudaFreeAsync(block, stream));
    OK(cudaDeviceSynchronize());
    uint64_t kept = host_figure(pool, cudaMemPoolAttrReservedMemCurrent);
    EXPECT(kept >= threshold && kept < 6 * MIB);
    OK(cudaFreeAsync(words_from(pool, 8 * MIB, stream), stream));
    OK(cudaStreamSynchronize(stream));
    OK(cudaMemPoolTrimTo(pool, 0));
    EXPECT_EQ(host_figure(pool, cudaMemPoolAttrReservedMemCurrent), 0);
    EXPECT_EQ(host_figure(pool, cudaMemPoolAttrUsedMemHigh), 8 * MIB);
}

ACTOR(host_pool_neither_waits_in_a_free_nor_gives_a_busy_block_to_another_stream)
{
    Gate gate;
    cudaMemPool_t pool = new_host_pool();
    cudaStream_t held = new_stream(), other = new_stream();
    uint32_t *first = words_from(pool, KIB, held);
    store_word<<<1, 1, 0, held>>>(first, 0);
    gate.hold(held);
    store_word<<<1, 1, 0, held>>>(first, 1);
    OK(cudaFreeAsync(first, held));
    uint32_t *second = words_from(pool, KIB, other);
    store_word<<<1, 1, 0, other>>>(second, 2);
    OK(cudaStreamSynchronize(other));
    OK(cudaMemPoolDestroy(pool));
    gate.open();
    OK(cudaDeviceSynchronize());
    EXPECT_EQ(*second, 2);
    OK(cudaFree(second));
}

ACTOR(host_pool_memory_outlasts_its_context)
{
    cudaMemPool_t pool = new_host_pool();
    uint32_t *seen = words_from(pool, KIB), *unseen = words_from(pool, KIB);
    store_word<<<1, 1>>>(seen, 3);
    OK(cudaDeviceSynchronize());
    *unseen = 4;
    OK(cudaDeviceReset());
    EXPECT(*seen == 3 && *unseen == 4);
    fold_word<<<1, 1>>>(seen, 1);
    fold_word<<<1, 1>>>(unseen, 1);
    OK(cudaDeviceSynchronize());
    EXPECT(*seen == folded(3, 1) && *unseen == folded(4, 1));
    OK(cudaFree(seen));
    OK(cudaDeviceReset());
    OK(cudaFree(unseen));
    OK(cudaMemPoolDestroy(pool));
}

ACTOR(host_pool_of_a_location_is_the_default_until_another_is_set)
{
    cudaMemLocation host = {cudaMemLocationTypeHost, 0};
    cudaMemPool_t usual, current, own = new_host_pool();
    OK(cudaMemGetDefaultMemPool(&usual, &host, cudaMemAllocationTypePinned));
    EXPECT_EQ(cudaMemPoolDestroy(usual), cudaErrorInvalidValue);
    EXPECT_EQ(cudaDeviceSetMemPool(0, own), cudaErrorInvalidValue);
    OK(cudaMemSetMemPool(&host, cudaMemAllocationTypePinned, own));
    OK(cudaMemGetMemPool(&current, &host, cudaMemAllocationTypePinned));
    EXPECT(current == own && own != usual);
    OK(cudaMemPoolDestroy(own));
    OK(cudaMemGetMemPool(&current, &host, cudaMemAllocationTypePinned));
    EXPECT(current == usual);
    EXPECT_EQ(cudaMemPoolTrimTo(own, 0), cudaErrorInvalidValue);
}

ACTOR(host_pool_size_is_rounded_up)
{
    cudaMemPool_t pool = new_host_pool(false, 2 * KIB);
    EXPECT(words_from(pool, 64) != words_from(pool, 64));
}

// Each block is filled by its own stream, and must hold that until its free.
ACTOR(host_pool_blocks_never_overlap)
{
    struct Block {
        uint32_t *words;
        size_t count;
        uint32_t value;
    } blocks[12] = {};

    struct random dice = {1};
    cudaMemPool_t pool = new_host_pool();
    cudaStream_t streams[] = {nullptr, new_stream(), new_stream(cudaStreamDefault)};
    for (uint32_t step = 1; step <= 150; step++) {
        size_t index = random_below(&dice, std::size(blocks));
        Block &block = blocks[index];
        cudaStream_t stream = streams[index % std::size(streams)];
        if (block.words && random_below(&dice, 2)) {
            OK(cudaStreamSynchronize(stream));
            EXPECT(block.words[0] == block.value && block.words[block.count - 1] == block.value);
        }
        if (block.words)
            OK(cudaFreeAsync(block.words, stream));
        block.count = 1 + random_size(&dice, 14);
        block.words = words_from(pool, block.count * sizeof *block.words, stream);
        store_word<<<1, 1, 0, stream>>>(block.words, block.value = step);
        store_word<<<1, 1, 0, stream>>>(block.words + block.count - 1, step);
    }
}

// As cuda.core does while it unpickles a buffer.
ACTOR(import_from_a_host_pool_before_any_context)
{
    Channel channel;
    pid_t child = channel.start_child([&] {
        char path[64];
        snprintf(path, sizeof path, "/proc/%d/fd/%d", getppid(), channel.receive<int>(CHILD));
        auto data = channel.receive<CUmemPoolPtrExportData>(CHILD);
        CUmemoryPool pool;
        CUdeviceptr start;
        size_t size;
        OK(cuInit(0));
        OK(UNLINKED(cuMemPoolImportFromShareableHandle)(&pool, (void *)(intptr_t)open(path, O_RDWR),
                                                        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                                        0));
        OK(UNLINKED(cuMemPoolImportPointer)(&start, pool, &data));
        OK(cuPointerGetAttribute(&size, CU_POINTER_ATTRIBUTE_RANGE_SIZE, start));
        EXPECT(size >= KIB);
        store_word<<<1, 1>>>((uint32_t *)start, 6);
        OK(cudaDeviceSynchronize());
    });
    cudaMemPool_t pool = new_host_pool(true);
    cudaMemPoolPtrExportData data;
    uint32_t *words = words_from(pool, KIB);
    int descriptor;
    OK(cudaDeviceSynchronize());
    OK(cudaMemPoolExportToShareableHandle(&descriptor, pool, cudaMemHandleTypePosixFileDescriptor,
                                          0));
    OK(cudaMemPoolExportPointer(&data, words));
    channel.send(PARENT, descriptor);
    channel.send(PARENT, data);
    expect_success_of(child);
    EXPECT_EQ(*words, 6);
}

// The second block takes the first one's place in the pool.
ACTOR(share_a_host_pool_with_a_child)
{
    Channel channel;
    pid_t child = channel.start_child([&] {
        char path[64];
        snprintf(path, sizeof path, "/proc/%d/fd/%d", getppid(), channel.receive<int>(CHILD));
        cudaMemPool_t pool;
        uint32_t *words;
        OK(cudaMemPoolImportFromShareableHandle(&pool, (void *)(intptr_t)open(path, O_RDWR),
                                                cudaMemHandleTypePosixFileDescriptor, 0));
        EXPECT_EQ(cudaMallocFromPoolAsync(&words, KIB, pool, nullptr), cudaErrorInvalidValue);
        for (uint32_t round = 1; round <= 2; round++) {
            auto data = channel.receive<cudaMemPoolPtrExportData>(CHILD), garbled = data;
            garbled.reserved[0] ^= 1;
            EXPECT_EQ(cudaMemPoolImportPointer((void **)&words, pool, &garbled),
                      cudaErrorInvalidValue);
            OK(cudaMemPoolImportPointer((void **)&words, pool, &data));
            EXPECT_EQ(*words, round);
            fold_word<<<1, 1>>>(words, 7);
            OK(cudaDeviceSynchronize());
            OK(cudaFree(words));
            channel.send(CHILD, 'd');
        }
    });
    cudaMemPool_t pool = new_host_pool(true);
    int descriptor;
    OK(cudaMemPoolExportToShareableHandle(&descriptor, pool, cudaMemHandleTypePosixFileDescriptor,
                                          0));
    channel.send(PARENT, descriptor);
    for (uint32_t round = 1; round <= 2; round++) {
        cudaMemPoolPtrExportData data;
        uint32_t *words = words_from(pool, KIB);
        store_word<<<1, 1>>>(words, round);
        OK(cudaDeviceSynchronize());
        OK(cudaMemPoolExportPointer(&data, words));
        channel.send(PARENT, data);
        channel.receive<char>(PARENT);
        EXPECT_EQ(*words, folded(round, 7));
        OK(cudaFree(words));
        OK(cudaMemPoolTrimTo(pool, 0));
    }
    expect_success_of(child);
}
