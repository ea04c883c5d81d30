// Managed memory. These hold whether or not the device reports concurrent managed access, since
// culvert keeps hints and shared pages working where it reports none.
#include <algorithm>

#include "cases.h"

static const cudaMemLocation ON_GPU = {cudaMemLocationTypeDevice, 0};
static const cudaMemLocation ON_CPU = {cudaMemLocationTypeHost, 0};

CASE(atomics_of_the_cpu_and_kernels_add_up_where_the_device_says_so)
{
    const uint32_t each = 200;
    int concurrent;
    OK(cudaDeviceGetAttribute(&concurrent, cudaDevAttrConcurrentManagedAccess, 0));
    for (uint32_t *word : {managed_words(1), address_of_managed_total()}) {
        *word = 0;
        for (uint32_t i = 0; i < each; i++)
            work_and_count<<<1, 1>>>(word, 100);
        if (!concurrent)
            OK(cudaDeviceSynchronize());
        for (uint32_t i = 0; i < each; i++, usleep(50))
            __atomic_fetch_add(word, 1, __ATOMIC_SEQ_CST);
        OK(cudaDeviceSynchronize());
        EXPECT_EQ(*word, 2 * each);
    }
}

CASE(hints_leave_managed_memory_as_it_is)
{
    const size_t count = MIB, size = count * sizeof(uint32_t);
    uint32_t *words = managed_words(count);
    cudaStream_t stream = new_stream();
    OK(cudaMemAdvise(words, size, cudaMemAdviseSetReadMostly, ON_GPU));
    OK(cudaMemPrefetchAsync(words, size, ON_GPU, 0, stream));
    OK(cudaStreamSynchronize(stream));
    std::fill_n(words, count, 100);
    OK(cudaMemAdvise(words, size, cudaMemAdviseUnsetReadMostly, ON_GPU));
    add_to_words(words, count, 1, stream);
    OK(cudaMemPrefetchAsync(words, size, ON_CPU, 0, stream));
    OK(cudaStreamSynchronize(stream));
    EXPECT_EQ(std::count(words, words + count, 101), count);
}

CASE(the_cpu_and_kernels_write_one_page_of_managed_memory)
{
    uint32_t *words = managed_words(64);
    Gate gate;
    gate.hold(nullptr);
    for (uint32_t i = 0; i < 64; i += 2)
        store_word<<<1, 1>>>(words + i, i);
    gate.open();
    for (uint32_t i = 1; i < 64; i += 2)
        words[i] = i;
    OK(cudaDeviceSynchronize());
    for (uint32_t i = 0; i < 64; i++)
        EXPECT_EQ(words[i], i);
}

CASE(a_copy_between_managed_buffers_waits_in_its_stream)
{
    const size_t count = 20000, size = count * sizeof(uint32_t);
    uint32_t *managed[] = {managed_words(count), managed_words(count)};
    uint32_t *pinned = pinned_words(count);
    std::pair<uint32_t *, uint32_t *> copies[] = {
        {managed[0], managed[1]}, {managed[0], pinned}, {pinned, managed[1]}};
    for (cudaStream_t stream : {new_stream(), (cudaStream_t) nullptr}) {
        for (auto [to, from] : copies) {
            std::fill_n(to, count, 0);
            std::fill_n(from, count, 1);
            Gate gate;
            gate.hold(stream);
            OK(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream));
            OK(cudaMemcpy2DAsync(to, 8, from, 8, 4, 2, cudaMemcpyDefault, stream));
            let_others_run();
            EXPECT_EQ(load(to), 0);
            store(from + count - 1, 2);
            gate.open();
            OK(cudaStreamSynchronize(stream));
            EXPECT(std::count(to, to + count, 1) == count - 1 && to[count - 1] == 2);
        }
    }
}

CASE(a_prefetch_in_the_legacy_stream_orders_the_blocking_streams)
{
    uint32_t *words = managed_words(1), *device = device_words(1);
    cudaStream_t first = new_stream(cudaStreamDefault), second = new_stream(cudaStreamDefault);
    Gate gate;
    gate.hold(first);
    fold_word<<<1, 1, 0, first>>>(device, 1);
    OK(cudaMemPrefetchAsync(words, sizeof *words, ON_GPU, 0, nullptr));
    fold_word<<<1, 1, 0, second>>>(device, 2);
    let_others_run();
    gate.open();
    OK(cudaDeviceSynchronize());
    EXPECT_EQ(read_word(device), folded(1, 2));
}

// The simulator keeps no advice, so this one is for culvert and for a GPU.
ACTOR(list_the_accessors_of_managed_memory)
{
    uint32_t *words = managed_words(1);
    int accessors[3];
    for (cudaMemLocation location : {ON_CPU, ON_GPU})
        OK(cudaMemAdvise(words, sizeof *words, cudaMemAdviseSetAccessedBy, location));
    OK(cudaMemRangeGetAttribute(accessors, sizeof accessors, cudaMemRangeAttributeAccessedBy, words,
                                sizeof *words));
    printf("%d %d %d\n", accessors[0], accessors[1], accessors[2]);
}

ACTOR(prefetch_much_managed_memory)
{
    uint32_t *words = managed_words(16 * MIB);
    for (cudaMemLocation location : {ON_CPU, ON_GPU, ON_GPU})
        OK(cudaMemPrefetchAsync(words, 64 * MIB, location, 0, nullptr));
}

CASE(sync_memops_reads_back_as_it_was_set)
{
    for (uint32_t *words : {managed_words(1), pinned_words(1), registered_words(1)}) {
        for (unsigned wanted : {0, 1, 0}) {
            unsigned got = 0;
            OK(cuPointerSetAttribute(&wanted, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                                     (CUdeviceptr)words));
            OK(cuPointerGetAttribute(&got, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, (CUdeviceptr)words));
            EXPECT_EQ(got, wanted);
        }
    }
}
