// The program's own memory, registered with the driver.
#include <sys/mman.h>

#include <thread>

#include "cases.h"

CASE(copies_chain_through_registered_memory)
{
    const size_t count = 70000, size = count * sizeof(uint32_t);
    uint32_t *words = registered_words(count), *device = device_words(count);
    cudaStream_t stream = new_stream();
    for (size_t i = 0; i < count; i++)
        words[i] = i;
    pause_microseconds<<<1, 1, 0, stream>>>(10000);
    for (int round = 0; round < 5; round++) {
        OK(cudaMemcpyAsync(device, words, size, cudaMemcpyHostToDevice, stream));
        add_to_words(device, count, 3, stream);
        OK(cudaMemcpyAsync(words, device, size, cudaMemcpyDeviceToHost, stream));
    }
    OK(cudaStreamSynchronize(stream));
    for (size_t i = 0; i < count; i++)
        EXPECT_EQ(words[i], i + 15);
}

CASE(every_kind_of_wait_shows_what_a_kernel_wrote)
{
    const size_t count = 5000;
    uint32_t *words = registered_words(count), *alias = on_device(words), *other = device_words(1);
    cudaStream_t stream = new_stream(cudaStreamDefault);
    cudaEvent_t event = new_event();
    std::function<void()> waits[] = {
        [&] { OK(cudaDeviceSynchronize()); },
        [&] { OK(cudaStreamSynchronize(stream)); },
        [&] { OK(cudaEventSynchronize(event)); },
        [&] { EXPECT(eventually([&] { return cudaStreamQuery(stream) == cudaSuccess; })); },
        [&] { EXPECT(eventually([&] { return cudaEventQuery(event) == cudaSuccess; })); },
        [&] { read_word(other); }};
    uint32_t base = 0;
    for (auto &wait : waits) {
        std::fill_n(words, count, base += 100);
        pause_microseconds<<<1, 1, 0, stream>>>(2000);
        add_to_words(alias, count, 7, stream);
        OK(cudaEventRecord(event, stream));
        wait();
        for (size_t i = 0; i < count; i++)
            EXPECT_EQ(words[i], base + 7);
    }
}

CASE(a_kernel_finds_registered_memory_by_its_host_address)
{
    uint32_t *in_arguments = registered_words(1), *in_an_upload = registered_words(1);
    auto **link = (uint32_t **)device_words(2);
    *in_arguments = 2;
    fold_word<<<1, 1>>>(in_arguments, 1);
    OK(cudaMemcpy(link, &in_an_upload, sizeof in_an_upload, cudaMemcpyHostToDevice));
    store_through_link<<<1, 1>>>(link, 8);
    OK(cudaDeviceSynchronize());
    EXPECT_EQ(*in_arguments, folded(2, 1));
    EXPECT_EQ(*in_an_upload, 8);
}

CASE(a_kernel_finds_registered_memory_in_a_table)
{
    const size_t count = 16 * KIB, size = count * sizeof(uint32_t *);
    auto **device = (uint32_t **)device_words(2 * count);
    auto **managed = (uint32_t **)managed_words(2 * count);
    std::vector<uint32_t *> pageable(count);
    for (uint32_t **table : {(uint32_t **)pinned_words(2 * count), managed, pageable.data()}) {
        uint32_t *target = table[count - 1] = registered_words(1, cudaHostRegisterDefault);
        if (table != managed)
            OK(cudaMemcpy(device, table, size, cudaMemcpyHostToDevice));
        store_through_link<<<1, 1>>>((table == managed ? managed : device) + count - 1, 42);
        OK(cudaDeviceSynchronize());
        EXPECT_EQ(*target, 42);
    }
}

CASE(a_copy_of_registered_memory_passes_a_host_function_of_another_stream)
{
    static uint32_t released;
    uint32_t *source = registered_words(KIB, cudaHostRegisterDefault), *device = device_words(KIB);
    cudaStream_t held = new_stream(), stream = new_stream();
    auto hold = [](void *) { EXPECT(eventually([] { return load(&released); })); };
    OK(cudaLaunchHostFunc(held, hold, nullptr));
    let_others_run();
    OK(cudaMemcpyAsync(device, source, PAGE, cudaMemcpyHostToDevice, stream));
    OK(cudaStreamSynchronize(stream));
    store(&released, 1);
    OK(cudaDeviceSynchronize());
}

CASE(a_host_function_shares_registered_memory_with_kernels)
{
    uint32_t *word = registered_words(1), *alias = on_device(word), wanted = 0;
    auto fold_on_host = [](void *word) { *(uint32_t *)word = folded(*(uint32_t *)word, 1); };
    for (uint32_t round = 0; round < 20; round++) {
        fold_word<<<1, 1>>>(alias, round);
        OK(cudaLaunchHostFunc(nullptr, fold_on_host, word));
        wanted = folded(folded(wanted, round), 1);
    }
    OK(cudaDeviceSynchronize());
    EXPECT_EQ(*word, wanted);
}

CASE(flags_in_registered_memory_cross_while_kernels_run)
{
    Gate loads_the_kernels;
    uint32_t *flags = registered_words(2), *alias = on_device(flags);
    for (uint32_t round = 1; round <= 5; round++) {
        await_word<<<1, 1>>>(alias, round);
        store_word<<<1, 1>>>(alias + 1, round);
    }
    for (uint32_t round = 1; round <= 5; round++) {
        store(flags, round);
        EXPECT(eventually([&] { return load(flags + 1) == round; }));
    }
    OK(cudaDeviceSynchronize());
}

CASE(neighbours_on_a_page_keep_their_writes)
{
    uint32_t *page = map_words(PAGE), *before = page + 99, *first = page + 100;
    uint32_t *second = page + 200, *after = page + 250, stop = 0, counted = 0;
    std::thread neighbour([&] {
        for (; !load(&stop); counted++) {
            store(before, load(before) + 1);
            store(after, load(after) + 1);
        }
    });
    for (uint32_t round = 1; round <= 10; round++) {
        OK(cudaHostRegister(first, 50 * sizeof *page, cudaHostRegisterMapped));
        OK(cudaHostRegister(second, 50 * sizeof *page, cudaHostRegisterMapped));
        add_to_words(on_device(first), 50, 1);
        OK(cudaDeviceSynchronize());
        OK(cudaHostUnregister(first));
        add_to_words(on_device(second), 50, 2);
        OK(cudaDeviceSynchronize());
        OK(cudaHostUnregister(second));
        EXPECT(first[0] == round && first[49] == round && second[49] == 2 * round);
    }
    store(&stop, 1);
    neighbour.join();
    EXPECT(*before == counted && *after == counted);
}

CASE(the_host_and_a_kernel_write_neighbouring_words)
{
    uint32_t *words = registered_words(64), *alias = on_device(words);
    Gate gate;
    gate.hold(nullptr);
    for (uint32_t i = 0; i < 64; i += 2)
        store_word<<<1, 1>>>(alias + i, i);
    gate.open();
    for (uint32_t i = 1; i < 64; i += 2)
        words[i] = i;
    OK(cudaDeviceSynchronize());
    for (uint32_t i = 0; i < 64; i++)
        EXPECT_EQ(words[i], i);
}

CASE(a_range_is_registered_once)
{
    uint32_t *words = map_words(3 * PAGE);
    OK(cudaHostRegister(words, 2 * PAGE, cudaHostRegisterDefault));
    EXPECT_EQ(cudaHostRegister(words, 2 * PAGE, 0), cudaErrorHostMemoryAlreadyRegistered);
    EXPECT_EQ(cudaHostRegister(words + KIB, 2 * PAGE, 0), cudaErrorHostMemoryAlreadyRegistered);
    OK(cudaHostUnregister(words));
    EXPECT_EQ(cudaHostUnregister(words), cudaErrorHostMemoryNotRegistered);
    EXPECT_EQ(cudaHostRegister(words, 0, 0), cudaErrorInvalidValue);
    OK(cudaHostRegister(words + KIB, 2 * PAGE, cudaHostRegisterDefault));
}

CASE(a_registered_file_mapping_reaches_the_file)
{
    uint32_t stored;
    int shared = memfd_create("registered", 0);
    EXPECT(shared >= 0 && ftruncate(shared, 2 * PAGE) == 0);
    uint32_t *words = map_words(2 * PAGE, MAP_SHARED, shared);
    OK(cudaHostRegister(words + KIB, PAGE, cudaHostRegisterMapped));
    store_word<<<1, 1>>>(on_device(words + KIB + 3), 123);
    OK(cudaDeviceSynchronize());
    EXPECT_EQ(pread(shared, &stored, sizeof stored, PAGE + 12), sizeof stored);
    EXPECT_EQ(stored, 123);
}

// Reads an address that the worker uses itself, so its copy of the range has to be elsewhere.
ACTOR(register_memory_at_a_given_address)
{
    const size_t count = 64, size = count * sizeof(uint32_t);
    uint32_t *device = device_words(count);
    void *wanted;
    puts("ready");
    EXPECT_EQ(scanf("%p", &wanted), 1);
    auto *words =
        (uint32_t *)mmap(wanted, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (words != wanted)
        skip("this process uses the address too");
    OK(cudaHostRegister(words, size, cudaHostRegisterDefault));
    for (uint32_t round = 1; round <= 2; round++) { // before and after a kernel has used it
        std::fill_n(words, count, round);
        OK(cudaMemcpyAsync(device, words, size, cudaMemcpyHostToDevice));
        add_to_words(device, count, 10);
        OK(cudaMemcpy2DAsync(words, 16, device, 16, 16, size / 16, cudaMemcpyDeviceToHost));
        add_to_words(on_device(words), count, 100);
        OK(cudaMemcpy2DAsync(device, 16, words, 16, 16, size / 16, cudaMemcpyHostToDevice));
        EXPECT_EQ(read_word(device + count - 1), round + 110);
        EXPECT_EQ(words[count - 1], round + 110);
    }
}
