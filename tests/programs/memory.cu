// Device, pinned, managed and stream-ordered memory, and questions about pointers.
#include "cases.h"

CASE(two_gibibytes_can_be_pinned)
{
    const size_t size = 2 * GIB, piece = MIB;
    uint8_t *pinned;
    OK(cudaMallocHost(&pinned, size));
    uint32_t *device = device_words(piece / 4);
    for (size_t offset : {size_t(0), GIB - piece / 2, size - piece}) {
        Bytes sent = noise(piece, offset >> 10);
        memcpy(pinned + offset, sent.data(), piece);
        OK(cudaMemcpyAsync(device, pinned + offset, piece, cudaMemcpyHostToDevice));
        store_word<<<1, 1>>>((uint32_t *)(pinned + offset + piece) - 1, 77);
        EXPECT(download(device, piece) == sent);
        EXPECT_EQ(((uint32_t *)(pinned + offset + piece))[-1], 77);
    }
    OK(cudaFreeHost(pinned));
}

CASE(a_copy_reads_pinned_memory_when_its_turn_comes)
{
    Gate gate;
    cudaStream_t stream = new_stream();
    uint32_t *pinned = pinned_words(2), *device = device_words(1);
    gate.hold(stream);
    OK(cudaMemcpyAsync(device, pinned, sizeof *device, cudaMemcpyHostToDevice, stream));
    OK(cudaMemcpyAsync(pinned + 1, device, sizeof *device, cudaMemcpyDeviceToHost, stream));
    let_others_run();
    pinned[0] = 42;
    gate.open();
    OK(cudaStreamSynchronize(stream));
    EXPECT_EQ(pinned[1], 42);
}

CASE(pinned_blocks_never_overlap)
{
    std::vector<std::pair<uint8_t *, size_t>> blocks(16);
    for (uint32_t round = 0; round < 120; round++) {
        size_t slot = round * 7 % blocks.size();
        auto &[bytes, size] = blocks[slot];
        if (bytes)
            EXPECT(Bytes(bytes, bytes + size) == noise(size, slot));
        OK(cudaFreeHost(bytes));
        size = 1 + (size_t(round) * 2654435761 % (64 << round % 15));
        OK(cudaMallocHost(&bytes, size));
        memcpy(bytes, noise(size, slot).data(), size);
    }
}

CASE(freeing_pinned_memory_waits_for_its_users)
{
    uint32_t *pinned = pinned_words(1), *device = device_words(1);
    *pinned = 9;
    pause_microseconds<<<1, 1>>>(20000);
    OK(cudaMemcpyAsync(device, pinned, sizeof *device, cudaMemcpyHostToDevice));
    OK(cudaFreeHost(pinned));
    *pinned_words(1) = 10;
    EXPECT_EQ(read_word(device), 9);
}

CASE(managed_memory_has_one_content)
{
    const size_t count = 300000, size = count * sizeof(uint32_t);
    uint32_t *words, *device = device_words(count);
    OK(cudaMallocManaged(&words, size));
    for (size_t i = 0; i < count; i++)
        words[i] = i;
    OK(cudaMemAdvise(words, size, cudaMemAdviseSetAccessedBy, {cudaMemLocationTypeDevice, 0}));
    OK(cudaMemPrefetchAsync(words, size, {cudaMemLocationTypeDevice, 0}, 0, nullptr));
    add_to_words(words, count, 1);
    OK(cudaMemcpy(device, words, size, cudaMemcpyDefault));
    add_to_words(device, count, 10);
    OK(cudaDeviceSynchronize());
    EXPECT_EQ(words[count - 1], count);
    OK(cudaMemcpy(words, device, size, cudaMemcpyDefault));
    OK(cudaDeviceSynchronize());
    for (size_t i = 0; i < count; i++)
        EXPECT_EQ(words[i], i + 11);
    OK(cudaFree(words));
}

CASE(a_kernel_follows_pointers_into_managed_and_pinned_memory)
{
    uint32_t **link, *managed;
    OK(cudaMallocManaged(&link, sizeof *link));
    OK(cudaMallocManaged(&managed, sizeof *managed));
    for (uint32_t *target : {managed, pinned_words(1)}) {
        *link = target;
        store_through_link<<<1, 1>>>(link, 31);
        OK(cudaDeviceSynchronize());
        EXPECT_EQ(*target, 31);
    }
}

CASE(stream_ordered_memory_lasts_until_its_free_is_reached)
{
    cudaStream_t stream = new_stream();
    uint32_t *results = pinned_words(20);
    pause_microseconds<<<1, 1, 0, stream>>>(10000);
    for (uint32_t i = 0; i < 20; i++) {
        uint32_t *word;
        OK(cudaMallocAsync(&word, (i + 1) * KIB, stream));
        OK(cudaMemcpyAsync(word, &i, sizeof i, cudaMemcpyHostToDevice, stream));
        fold_word<<<1, 1, 0, stream>>>(word, 1);
        OK(cudaMemcpyAsync(results + i, word, sizeof *word, cudaMemcpyDeviceToHost, stream));
        OK(cudaFreeAsync(word, stream));
    }
    OK(cudaStreamSynchronize(stream));
    for (uint32_t i = 0; i < 20; i++)
        EXPECT_EQ(results[i], folded(i, 1));
}

static cudaMemoryType type_of(const void *pointer)
{
    cudaPointerAttributes attributes;
    OK(cudaPointerGetAttributes(&attributes, pointer));
    return attributes.type;
}

struct Kinds {
    static constexpr size_t SIZE = 100 * KIB + 4;
    Bytes plain = Bytes(SIZE), registered = Bytes(SIZE);
    uint8_t *device = (uint8_t *)device_words(SIZE / 4);
    uint8_t *pinned = (uint8_t *)pinned_words(SIZE / 4);
    uint8_t *managed;

    Kinds()
    {
        OK(cudaMallocManaged(&managed, SIZE));
        OK(cudaHostRegister(registered.data(), SIZE, cudaHostRegisterDefault));
    }

    std::vector<uint8_t *> all()
    {
        return {plain.data(), registered.data(), device, pinned, managed};
    }
};

CASE(pointers_tell_their_kind_until_they_are_freed)
{
    Kinds kinds;
    for (size_t offset : {size_t(0), PAGE + 1, Kinds::SIZE - 1}) {
        EXPECT_EQ(type_of(kinds.device + offset), cudaMemoryTypeDevice);
        EXPECT_EQ(type_of(kinds.pinned + offset), cudaMemoryTypeHost);
        EXPECT_EQ(type_of(kinds.managed + offset), cudaMemoryTypeManaged);
        EXPECT_EQ(type_of(&kinds.registered[offset]), cudaMemoryTypeHost);
    }
    EXPECT_EQ(type_of(&kinds.plain[PAGE]), cudaMemoryTypeUnregistered);
    for (uint8_t *base : {kinds.device, kinds.pinned, kinds.managed, kinds.registered.data()}) {
        CUdeviceptr start, inside = (CUdeviceptr)base + 5000;
        size_t size;
        OK(cuPointerGetAttribute(&start, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, inside));
        OK(cuPointerGetAttribute(&size, CU_POINTER_ATTRIBUTE_RANGE_SIZE, inside));
        EXPECT(start == (CUdeviceptr)base && size == Kinds::SIZE);
    }
    OK(cudaFree(kinds.device));
    OK(cudaFree(kinds.managed));
    OK(cudaFreeHost(kinds.pinned));
    OK(cudaHostUnregister(kinds.registered.data()));
    for (uint8_t *base : kinds.all())
        EXPECT_EQ(type_of(base + PAGE), cudaMemoryTypeUnregistered);
}

CASE(a_copy_works_out_the_kinds_of_both_ends)
{
    Kinds from, to;
    uint32_t seed = 0;
    for (uint8_t *source : from.all()) {
        for (uint8_t *target : to.all()) {
            Bytes sent = noise(Kinds::SIZE - 10, ++seed), back(sent.size());
            OK(cudaMemcpyAsync(source + 1, sent.data(), sent.size(), cudaMemcpyDefault));
            OK(cudaMemcpyAsync(target + 9, source + 1, sent.size(), cudaMemcpyDefault));
            OK(cudaMemcpyAsync(back.data(), target + 9, sent.size(), cudaMemcpyDefault));
            OK(cudaDeviceSynchronize());
            EXPECT(back == sent);
        }
    }
}
