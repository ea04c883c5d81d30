// Kernels get their arguments and shapes, however they are launched.
#include <string>

#include "cases.h"
#include "kernels_ptx.h"

CASE(kernel_changes_uploaded_data)
{
    std::vector<uint32_t> words(100003);
    for (size_t i = 0; i < words.size(); i++)
        words[i] = i * i;
    size_t size = words.size() * sizeof words[0];
    uint32_t *device = device_words(words.size());
    OK(cudaMemcpy(device, words.data(), size, cudaMemcpyHostToDevice));
    add_to_words(device, words.size(), 9);
    OK(cudaMemcpy(words.data(), device, size, cudaMemcpyDeviceToHost));
    for (size_t i = 0; i < words.size(); i++)
        EXPECT_EQ(words[i], uint32_t(i * i + 9));
}

CASE(arguments_are_copied_at_the_launch)
{
    const int count = 300;
    auto *sums = (int64_t *)pinned_words(2 * count);
    int8_t tiny;
    Record record;
    int16_t small;
    int64_t large;
    void *arguments[] = {&tiny, &record, &small, &large};
    for (int i = 0; i < count; i++) {
        tiny = -i % 100;
        record = {i * 1000.0, &sums[i], {1, 2, int16_t(i)}};
        small = -3 * i;
        large = int64_t(i) << 40;
        OK(cudaLaunchKernel((void *)sum_mixed, 1, 1, arguments, 0, nullptr));
    }
    OK(cudaDeviceSynchronize());
    for (int i = 0; i < count; i++)
        EXPECT_EQ(sums[i], -i % 100 + 998 * i + (int64_t(i) << 40));
}

// Together they fill a channel's ring several times.
CASE(large_arguments_arrive_whole)
{
    const uint32_t count = 100;
    uint32_t *sums = device_words(count);
    Table table;
    for (uint32_t i = 0; i < count; i++) {
        std::fill(std::begin(table.entries), std::end(table.entries), i);
        sum_table<<<1, 1>>>(sums + i, table);
    }
    OK(cudaGetLastError());
    for (uint32_t i = 0; i < count; i++)
        EXPECT_EQ(read_word(sums + i), i * std::size(table.entries));
}

CASE(each_launch_keeps_its_own_shape)
{
    const uint32_t count = 12;
    auto *shapes = (Shape *)pinned_words(count * sizeof(Shape) / sizeof(uint32_t));
    for (uint32_t i = 0; i < count; i++)
        store_shape<<<dim3(i + 1, 2, 3), dim3(4, 1 + i % 2, 2), i % 3 * 128>>>(shapes + i);
    OK(cudaDeviceSynchronize());
    for (uint32_t i = 0; i < count; i++) {
        Shape wanted = {{i + 1, 2, 3}, {4, 1 + i % 2, 2}, i % 3 * 128};
        EXPECT(memcmp(shapes + i, &wanted, sizeof wanted) == 0);
    }
}

CASE(cooperative_and_extended_launches_run)
{
    uint32_t *word = device_words(1);
    uint32_t value = 5, wanted = 0;
    void *arguments[] = {&word, &value};
    cudaLaunchAttribute cooperative = {cudaLaunchAttributeCooperative};
    cooperative.val.cooperative = 1;
    cudaLaunchConfig_t config = {dim3(2), dim3(32), 0, nullptr, &cooperative, 1};
    for (int round = 0; round < 3; round++) {
        OK(cudaLaunchCooperativeKernel((void *)fold_word, 2, 32, arguments, 0, nullptr));
        OK(cudaLaunchKernelEx(&config, fold_word, word, 6U));
        wanted = folded(folded(wanted, 5), 6);
    }
    // Only the grid differs from the launches that worked.
    config.gridDim = 1 << 20;
    EXPECT_EQ(cudaLaunchKernelEx(&config, fold_word, word, 7U), cudaErrorCooperativeLaunchTooLarge);
    EXPECT_EQ(cudaLaunchCooperativeKernel((void *)fold_word, 1 << 20, 32, arguments, 0, nullptr),
              cudaErrorCooperativeLaunchTooLarge);
    EXPECT_EQ(read_word(word), wanted);
}

CASE(driver_launches_take_kernels_functions_and_packed_arguments)
{
    struct {
        uint32_t *word;
        uint32_t value;
    } packed = {device_words(1), 3};
    size_t size = sizeof packed.word + sizeof packed.value;
    void *arguments[] = {&packed.word, &packed.value};
    void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &packed, CU_LAUNCH_PARAM_BUFFER_SIZE, &size,
                     CU_LAUNCH_PARAM_END};
    CUlibrary library;
    CUkernel kernel;
    CUfunction function;
    const char *name;
    OK(cuLibraryLoadData(&library, KERNELS_PTX, nullptr, nullptr, 0, nullptr, nullptr, 0));
    EXPECT_EQ(cuLibraryGetKernel(&kernel, library, "absent"), CUDA_ERROR_NOT_FOUND);
    OK(cuLibraryGetKernel(&kernel, library, "fold_word"));
    OK(cuKernelGetFunction(&function, kernel));
    OK(cuFuncGetName(&name, function));
    uint32_t wanted = 0;
    for (CUfunction handle : {(CUfunction)kernel, function, (CUfunction)kernel, function}) {
        OK(cuLaunchKernel(handle, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr));
        OK(cuLaunchKernel(handle, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, extra));
        wanted = folded(folded(wanted, 3), 3);
    }
    EXPECT_EQ(read_word(packed.word), wanted);
    EXPECT(strcmp(name, "fold_word") == 0);
    OK(cuLibraryUnload(library));
}

// The driver gives the second function the first one's address, with other parameters.
CASE(an_unloaded_function_is_forgotten)
{
    uint32_t *word = device_words(1);
    uint32_t one = 1, two = 2, wanted = 0;
    void *arguments[] = {&word, &one, &two};
    for (int round = 0; round < 6; round++) {
        CUmodule module;
        CUfunction function;
        OK(cuModuleLoadData(&module, KERNELS_PTX));
        OK(cuModuleGetFunction(&function, module, round % 2 ? "add_to_each" : "fold_word"));
        for (int i = 0; i < 2; i++) {
            OK(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr));
            wanted = round % 2 ? wanted + two : folded(wanted, one);
        }
        EXPECT_EQ(read_word(word), wanted);
        OK(cuModuleUnload(module));
    }
}

CASE(a_module_is_loaded_from_a_file_of_the_programs)
{
    uint32_t *word = device_words(1), value = 8;
    void *arguments[] = {&word, &value};
    CUmodule module;
    CUfunction function;
    FILE *file = tmpfile();
    EXPECT(file && fputs(KERNELS_PTX, file) >= 0 && fflush(file) == 0);
    std::string path = "/proc/self/fd/" + std::to_string(fileno(file));
    OK(cuModuleLoad(&module, path.c_str()));
    fclose(file);
    OK(cuModuleGetFunction(&function, module, "fold_word"));
    OK(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr));
    EXPECT_EQ(read_word(word), value);
    EXPECT_EQ(cuModuleLoad(&module, "/no/such/module"), CUDA_ERROR_FILE_NOT_FOUND);
}

CASE(occupancy_follows_the_kernels_attributes)
{
    int before, after;
    cudaFuncAttributes attributes;
    OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&before, fold_word, 32, 60 * KIB));
    OK(cudaFuncSetAttribute(fold_word, cudaFuncAttributeMaxDynamicSharedMemorySize, 60 * KIB));
    OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&after, fold_word, 32, 60 * KIB));
    OK(cudaFuncGetAttributes(&attributes, fold_word));
    EXPECT(before == 0 && after > 0);
    EXPECT_EQ(attributes.maxDynamicSharedSizeBytes, 60 * KIB);
}

CASE(a_block_size_is_found_with_the_programs_own_function)
{
    CUfunction function;
    int grid, block, fixed_grid, fixed_block;
    OK(cudaGetFuncBySymbol(&function, (void *)fold_word));
    auto constant = [](int) { return 20 * KIB; };
    OK(cuOccupancyMaxPotentialBlockSize(&grid, &block, function, constant, 0, 300));
    OK(cuOccupancyMaxPotentialBlockSize(&fixed_grid, &fixed_block, function, nullptr, 20 * KIB,
                                        300));
    EXPECT(grid == fixed_grid && block == fixed_block);
    auto only_one_warp_fits = [](int threads) { return threads > 32 ? MIB : 0; };
    OK(cuOccupancyMaxPotentialBlockSize(&grid, &block, function, only_one_warp_fits, 0, 0));
    EXPECT(grid > 0 && block == 32);
}

CASE(a_cluster_must_divide_its_grid)
{
    int major;
    OK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
    if (major < 9)
        skip("the device has no clusters");
    uint32_t *word = device_words(1), wanted = 0;
    cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {2, 1, 1};
    for (unsigned grid : {4, 4, 6, 5, 4}) {
        cudaLaunchConfig_t config = {dim3(grid), dim3(32), 0, nullptr, &cluster, 1};
        EXPECT_EQ(cudaLaunchKernelEx(&config, fold_word, word, grid),
                  grid % 2 ? cudaErrorInvalidClusterSize : cudaSuccess);
        wanted = grid % 2 ? wanted : folded(wanted, grid);
    }
    EXPECT_EQ(read_word(word), wanted);
}

CASE(device_output_arrives_before_the_wait_returns)
{
    FILE *file = tmpfile();
    EXPECT(file && dup2(fileno(file), STDOUT_FILENO) >= 0);
    cudaStream_t stream = new_stream();
    std::string wanted;
    for (uint32_t round = 0; round < 4; round++) {
        for (uint32_t number = round * 100; number < round * 101 + 1; number++) {
            say_number<<<1, 1, 0, stream>>>(number);
            wanted += "the device says " + std::to_string(number) + "\n";
        }
        OK(round % 2 ? cudaStreamSynchronize(stream) : cudaDeviceSynchronize());
        puts("the host goes on");
        wanted += "the host goes on\n";
    }
    fflush(stdout);
    std::string printed(wanted.size() + 1, '\0');
    printed.resize(pread(fileno(file), printed.data(), printed.size(), 0));
    EXPECT(printed == wanted);
    fclose(file);
}
