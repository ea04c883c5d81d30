// Whoever sees a flag sees the data that was written before it.
#include <algorithm>

#include "cases.h"

constexpr uint32_t FLAG_ROUNDS = 10;

static void await_flag(const uint32_t *flag, uint32_t value)
{
    for (int spins = 0; spins < 100000 && load(flag) != value; spins++)
        ;
    EXPECT(eventually([&] { return load(flag) == value; }));
}

// `produce` queues work that fills the data with the round's number.
static void expect_data_before_flag(uint32_t *data, size_t count,
                                    const std::function<void(uint32_t, cudaStream_t)> &produce)
{
    uint32_t *flag = pinned_words(1);
    cudaStream_t stream = new_stream();
    for (uint32_t round = 1; round <= FLAG_ROUNDS; round++) {
        pause_microseconds<<<1, 1, 0, stream>>>(5000);
        produce(round, stream);
        OK(cuStreamWriteValue32(stream, (CUdeviceptr)flag, round, 0));
        await_flag(flag, round);
        EXPECT(load(data + count - 1) == round && load(data) == round);
        OK(cudaStreamSynchronize(stream));
    }
}

static void expect_download_before_flag(uint32_t *data, size_t count)
{
    uint32_t *device = device_words(count);
    expect_data_before_flag(data, count, [&](uint32_t round, cudaStream_t stream) {
        OK(cuMemsetD32Async((CUdeviceptr)device, round, count, stream));
        OK(cudaMemcpyAsync(data, device, count * sizeof *data, cudaMemcpyDeviceToHost, stream));
    });
}

CASE(a_flag_follows_a_download_to_registered_memory)
{
    expect_download_before_flag(registered_words(MIB), MIB);
    expect_download_before_flag(registered_words(MIB, cudaHostRegisterDefault), MIB);
}

CASE(a_flag_follows_a_download_to_pinned_memory)
{
    expect_download_before_flag(pinned_words(MIB), MIB);
    expect_download_before_flag(registered_words(1, cudaHostRegisterDefault), 1);
}

CASE(a_flag_follows_what_a_kernel_wrote)
{
    for (size_t count : {MIB, (size_t)1}) {
        uint32_t *data = pinned_words(count);
        expect_data_before_flag(data, count, [&](uint32_t, cudaStream_t stream) {
            add_to_words(data, count, 1, stream);
        });
    }
}

CASE(a_downloaded_flag_follows_what_a_kernel_wrote)
{
    uint32_t *data = pinned_words(MIB), *device = device_words(1);
    uint32_t *flag = registered_words(1, cudaHostRegisterDefault);
    cudaStream_t stream = new_stream();
    for (uint32_t round = 1; round <= FLAG_ROUNDS; round++) {
        add_to_words(data, MIB, 1, stream);
        add_to_words(device, 1, 1, stream);
        OK(cudaMemcpyAsync(flag, device, sizeof *flag, cudaMemcpyDeviceToHost, stream));
        await_flag(flag, round);
        EXPECT_EQ(load(data + MIB - 1), round);
    }
}

CASE(a_flag_between_its_data_follows_it)
{
    const size_t count = 1536;
    const uint32_t step = 0x01010101;
    uint32_t *below = pinned_words(2 * count + 1), *flag = below + count, *above = flag + 1;
    for (uint32_t round = 1; round <= 5 * FLAG_ROUNDS; round++) {
        add_to_words(below, count, step);
        add_to_words(above, count, step);
        store_word<<<1, 1>>>(flag, round);
        await_flag(flag, round);
        EXPECT(load(above + count - 1) == round * step && load(below) == round * step);
    }
}

// The program writes at any moment of a search for changes, so this takes many rounds.
CASE(a_stream_that_sees_a_flag_sees_the_word_before_it)
{
    Gate loads_the_kernels;
    uint32_t *flag = pinned_words(1), *data = pinned_words(4 * MIB);
    cudaStream_t stream = new_stream();
    for (uint32_t round = 1; round <= 5 * FLAG_ROUNDS; round++) {
        OK(cuStreamWaitValue32(stream, (CUdeviceptr)flag, round, CU_STREAM_WAIT_VALUE_EQ));
        fold_word<<<1, 1, 0, stream>>>(data, 0);
        usleep(round * 61 % 3000);
        store(data, round);
        store(flag, round);
        OK(cudaStreamSynchronize(stream));
        EXPECT_EQ(*data, folded(round, 0));
    }
}

// `release` lets the kernel that holds the stream end, by way of a word of device memory.
static void expect_upload_to_read_late(size_t count, const std::function<void(uint32_t *)> &release)
{
    Gate loads_the_kernels;
    uint32_t *source = pinned_words(count), *device = device_words(count), *gate = device_words(1);
    cudaStream_t stream = new_stream();
    await_word<<<1, 1, 0, stream>>>(gate, 1);
    OK(cudaMemcpyAsync(device, source, count * sizeof *source, cudaMemcpyHostToDevice, stream));
    let_others_run();
    source[count - 1] = 42;
    release(gate);
    OK(cudaStreamSynchronize(stream));
    EXPECT_EQ(read_word(device + count - 1), 42);
}

CASE(a_source_may_be_filled_until_another_stream_releases_its_upload)
{
    cudaStream_t control = new_stream();
    for (size_t count : {(size_t)1, MIB, 10 * MIB}) {
        expect_upload_to_read_late(count, [&](uint32_t *gate) {
            OK(cuStreamWriteValue32(control, (CUdeviceptr)gate, 1, 0));
        });
        expect_upload_to_read_late(
            count, [&](uint32_t *gate) { store_word<<<1, 1, 0, control>>>(gate, 1); });
    }
}

CASE(each_upload_of_one_source_carries_what_the_host_function_before_it_wrote)
{
    const uint32_t rounds = 20;
    uint32_t *source = pinned_words(MIB), *device = device_words(rounds);
    cudaStream_t stream = new_stream();
    for (uint32_t round = 0; round < rounds; round++) {
        OK(cudaLaunchHostFunc(
            stream, [](void *word) { ++*(uint32_t *)word; }, source));
        OK(cudaMemcpyAsync(device + round, source, sizeof *source, cudaMemcpyDefault, stream));
    }
    OK(cudaStreamSynchronize(stream));
    for (uint32_t round = 0; round < rounds; round++)
        EXPECT_EQ(read_word(device + round), round + 1);
}
