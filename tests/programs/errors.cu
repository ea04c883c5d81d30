// An error comes from the call that caused it, and sticks only after a device fault.
#include "cases.h"
#include <atomic>
#include <thread>

static cudaError_t try_fold(uint32_t *word, dim3 grid, dim3 block, size_t shared = 0)
{
    fold_word<<<grid, block, shared>>>(word, 1);
    return cudaGetLastError();
}

// Each bad launch follows good ones of the same kernel, which culvert has learned to queue.
CASE(a_bad_launch_is_refused_at_once_and_alone)
{
    struct {
        dim3 grid, block;
        size_t shared;
    } bad[] = {{0, 32},
               {dim3(1, 1, 0), 32},
               {1U << 31, 32},
               {dim3(1, 65536), 32},
               {dim3(1, 1, 65536), 32},
               {1, 0},
               {1, 1025},
               {1, dim3(2, 2, 65)},
               {1, dim3(16, 16, 5)},
               {1, 32, 48 * KIB + 1}};
    uint32_t *word = device_words(1), wanted = 0;
    for (auto &launch : bad) {
        for (int i = 0; i < 2; i++, wanted = folded(wanted, 1))
            OK(try_fold(word, 1, 32));
        EXPECT_EQ(try_fold(word, launch.grid, launch.block, launch.shared), cudaErrorInvalidValue);
    }
    fold_in_narrow_block<<<1, 65>>>(word, 1);
    EXPECT_EQ(cudaGetLastError(), cudaErrorInvalidValue);
    EXPECT_EQ(read_word(word), wanted);
}

CASE(a_launch_follows_the_attributes_of_the_moment)
{
    uint32_t *word = device_words(1), wanted = 0;
    auto allow = [](int bytes) {
        return cudaFuncSetAttribute(fold_word, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
    };
    for (int round = 0; round < 3; round++) {
        OK(allow(60 * KIB));
        for (int i = 0; i < 2; i++, wanted = folded(wanted, 1))
            OK(try_fold(word, 1, 32, 60 * KIB));
        OK(allow(50 * KIB));
        EXPECT_EQ(try_fold(word, 1, 32, 60 * KIB), cudaErrorInvalidValue);
    }
    EXPECT_EQ(allow(MIB), cudaErrorInvalidValue);
    EXPECT_EQ(read_word(word), wanted);
}

CASE(a_copy_or_fill_out_of_bounds_changes_nothing)
{
    const size_t size = 2 * MIB;
    auto *device = (uint8_t *)device_words(size / 4);
    auto *pinned = (uint8_t *)pinned_words(size);
    Bytes pageable = noise(2 * size, 1);
    auto address = (CUdeviceptr)device;
    EXPECT_EQ(cuMemsetD8Async(address + 1, 1, size, nullptr), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(cuMemsetD32Async(address + 2, 1, 1, nullptr), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(cuMemsetD2D8Async(address, MIB, 1, 16, 3, nullptr), CUDA_ERROR_INVALID_VALUE);
    for (uint8_t *host : {pinned, pageable.data()}) {
        EXPECT_EQ(cuMemcpyHtoDAsync(address, host, size + 1, nullptr), CUDA_ERROR_INVALID_VALUE);
        EXPECT_EQ(cuMemcpyHtoDAsync(address + size - 4, host, 8, nullptr),
                  CUDA_ERROR_INVALID_VALUE);
        EXPECT_EQ(cuMemcpyDtoH(host, address + 1, size), CUDA_ERROR_INVALID_VALUE);
    }
    OK(cuMemcpyHtoDAsync(0, nullptr, 0, nullptr));
    EXPECT(download(device, size) == Bytes(size));
    EXPECT(pageable == noise(2 * size, 1));
}

CASE(bad_allocations_and_frees_are_refused)
{
    CUdeviceptr memory = (CUdeviceptr)device_words(KIB), unused;
    EXPECT_EQ(cuMemAlloc(&unused, 0), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(cuMemAlloc(&unused, 1024 * GIB), CUDA_ERROR_OUT_OF_MEMORY);
    EXPECT_EQ(cuMemAlloc(nullptr, 64), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(cuMemFree(memory + 512), CUDA_ERROR_INVALID_VALUE);
    OK(cuMemsetD8(memory, 1, 4 * KIB));
    OK(cuMemFree(memory));
    EXPECT_EQ(cuMemFree(memory), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(cuMemsetD8Async(memory, 1, 4, nullptr), CUDA_ERROR_INVALID_VALUE);
    OK(cudaDeviceSynchronize());
}

CASE(bad_handles_and_flags_are_refused)
{
    CUevent event;
    CUstream stream;
    CUmodule module;
    float milliseconds;
    cudaEvent_t untimed = new_event();
    OK(cudaEventRecord(untimed));
    EXPECT_EQ(cuEventRecord(nullptr, nullptr), CUDA_ERROR_INVALID_HANDLE);
    EXPECT_EQ(cuEventCreate(&event, CU_EVENT_INTERPROCESS), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(cuStreamCreate(&stream, 0x7000), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(cuModuleLoadData(&module, "This sentence is long enough, but is not a program."),
              CUDA_ERROR_INVALID_IMAGE);
    OK(cudaDeviceSynchronize());
    EXPECT_EQ(cuEventElapsedTime(&milliseconds, untimed, untimed), CUDA_ERROR_INVALID_HANDLE);
}

CASE(a_fault_sticks_for_all_threads)
{
    uint32_t *word = device_words(1), host = 0;
    cudaEvent_t event = new_event();
    cudaStream_t stream = new_stream();
    OK(try_fold(word, 1, 1));
    OK(cudaEventRecord(event));
    OK(cudaDeviceSynchronize());
    OK(try_fold(nullptr, 1, 1));
    EXPECT_EQ(cudaStreamSynchronize(nullptr), cudaErrorIllegalAddress);
    in_threads(2, [&](int) {
        void *more;
        EXPECT_EQ(try_fold(word, 1, 1), cudaErrorIllegalAddress);
        EXPECT_EQ(cudaMemsetAsync(word, 0, 4), cudaErrorIllegalAddress);
        EXPECT_EQ(cudaMemcpyAsync(word, &host, 4, cudaMemcpyHostToDevice), cudaErrorIllegalAddress);
        EXPECT_EQ(cudaEventQuery(event), cudaErrorIllegalAddress);
        EXPECT_EQ(cudaEventRecord(event), cudaErrorIllegalAddress);
        EXPECT_EQ(cudaStreamQuery(stream), cudaErrorIllegalAddress);
        EXPECT_EQ(cudaMalloc(&more, 64), cudaErrorIllegalAddress);
        EXPECT_EQ(cudaDeviceSynchronize(), cudaErrorIllegalAddress);
    });
}

CASE(a_fault_reaches_a_program_that_only_polls)
{
    cudaStream_t stream = new_stream();
    store_word<<<1, 1, 0, stream>>>(device_words(1), 1);
    store_word<<<1, 1, 0, stream>>>(nullptr, 1);
    EXPECT(eventually([&] { return cudaStreamQuery(stream) == cudaErrorIllegalAddress; }));
}

static thread_local int lines_here;

static void count_line(void *total, CUlogLevel, char *text, size_t)
{
    EXPECT(*text);
    lines_here++;
    ++*(std::atomic<int> *)total;
}

CASE(log_lines_reach_the_failing_threads_before_their_calls_return)
{
    std::atomic<int> total = 0, own = 0;
    CUlogsCallbackHandle handle;
    auto fail = [] {
        int value;
        lines_here = 0;
        EXPECT_EQ(cuDeviceGetAttribute(&value, (CUdevice_attribute)9999, 0),
                  CUDA_ERROR_INVALID_VALUE);
        return lines_here;
    };
    auto fail_often = [&] {
        for (int i = 0; i < 20; i++, own += lines_here)
            EXPECT(fail());
    };
    OK(cuInit(0));
    OK(cuLogsRegisterCallback(count_line, &total, &handle));
    std::thread other(fail_often);
    fail_often();
    other.join();
    OK(cuLogsUnregisterCallback(handle));
    EXPECT(!fail() && total == own);
}
