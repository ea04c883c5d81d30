// Loading kernels and preparing them for their first launch, much of which a client does ahead.
#include "cases.h"
#include "kernels_ptx.h"

asm(".pushsection .rodata; .balign 8; lone_kernel_cubin: .incbin \"lone_kernel.cubin\"; "
    ".popsection");
extern "C" const char lone_kernel_cubin[];

constexpr auto DYNAMIC_SHARED = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
constexpr auto CARVEOUT = CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
constexpr auto LARGE_CLUSTERS = CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED;

static int attribute_of_device(cudaDeviceAttr which)
{
    int value;
    OK(cudaDeviceGetAttribute(&value, which, 0));
    return value;
}

static int attribute_of_kernel(CUkernel kernel, int which)
{
    int value;
    OK(cuKernelGetAttribute(&value, CUfunction_attribute(which), kernel, 0));
    return value;
}

static CUkernel load_fold_word(CUlibrary *library, const void *image = lone_kernel_cubin)
{
    if (attribute_of_device(cudaDevAttrComputeCapabilityMajor) != 9)
        skip("the cubin is for compute capability 9");
    CUkernel kernel;
    OK(cuLibraryLoadData(library, image, nullptr, nullptr, 0, nullptr, nullptr, 0));
    EXPECT_EQ(cuLibraryGetKernel(nullptr, *library, "fold_word"), CUDA_ERROR_INVALID_VALUE);
    OK(cuLibraryGetKernel(&kernel, *library, "fold_word"));
    return kernel;
}

static void fold_with(CUkernel kernel, uint32_t *word, uint32_t value, unsigned shared_bytes = 0)
{
    void *arguments[] = {&word, &value};
    OK(cuLaunchKernel((CUfunction)kernel, 1, 1, 1, 1, 1, 1, shared_bytes, nullptr, arguments,
                      nullptr));
}

CASE(kernels_are_prepared_as_cublas_does)
{
    uint32_t *word = device_words(1), wanted = 0;
    std::vector<CUlibrary> libraries(10);
    for (CUlibrary &library : libraries) {
        CUkernel kernel = load_fold_word(&library);
        EXPECT(attribute_of_kernel(kernel, DYNAMIC_SHARED) < 100 * KIB);
        OK(cuKernelSetAttribute(DYNAMIC_SHARED, 100 * KIB, kernel, 0));
        EXPECT_EQ(attribute_of_kernel(kernel, LARGE_CLUSTERS), 0);
        OK(cuKernelSetAttribute(LARGE_CLUSTERS, 1, kernel, 0));
        OK(cuKernelSetAttribute(CARVEOUT, 100, kernel, 0));
        fold_with(kernel, word, 7, 100 * KIB);
        EXPECT_EQ(attribute_of_kernel(kernel, CARVEOUT), 100);
        wanted = folded(wanted, 7);
    }
    EXPECT_EQ(read_word(word), wanted);
    OK(cudaDeviceSynchronize());
    for (CUlibrary library : libraries)
        OK(cuLibraryUnload(library));
}

CASE(the_usual_settings_of_a_kernel_change_nothing_else)
{
    OK(cudaFree(nullptr));
    int limit = attribute_of_device(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    for (int round = 0; round < 3; round++) {
        CUlibrary library;
        CUkernel kernel = load_fold_word(&library);
        std::vector<int> wanted;
        for (int which = 0; which <= CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE;
             which++)
            wanted.push_back(attribute_of_kernel(kernel, which));
        int most = limit - wanted[CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES];
        for (int refused : {most + 1, -1})
            EXPECT_EQ(cuKernelSetAttribute(DYNAMIC_SHARED, refused, kernel, 0),
                      CUDA_ERROR_INVALID_VALUE);
        OK(cuKernelSetAttribute(DYNAMIC_SHARED, wanted[DYNAMIC_SHARED] = most, kernel, 0));
        OK(cuKernelSetAttribute(LARGE_CLUSTERS, wanted[LARGE_CLUSTERS] = 1, kernel, 0));
        OK(cuKernelSetAttribute(CARVEOUT, wanted[CARVEOUT] = 100, kernel, 0));
        for (size_t which = 0; which < wanted.size(); which++)
            EXPECT_EQ(attribute_of_kernel(kernel, which), wanted[which]);
        OK(cuLibraryUnload(library));
    }
}

CASE(a_library_gives_only_the_kernel_that_is_named)
{
    uint32_t *word = device_words(1);
    for (const void *image : {(const void *)lone_kernel_cubin, (const void *)KERNELS_PTX}) {
        CUlibrary library;
        CUkernel kernel = load_fold_word(&library, image), other;
        fold_with(kernel, word, 1);
        EXPECT_EQ(cuLibraryGetKernel(&other, library, "absent"), CUDA_ERROR_NOT_FOUND);
        OK(cuLibraryGetKernel(&other, library, "fold_word"));
        EXPECT(other == kernel);
    }
    EXPECT_EQ(read_word(word), folded(1, 1));
}

// Loading its code would wait for the stream.
CASE(a_kernel_is_looked_up_while_work_waits_for_the_program)
{
    uint32_t *word = device_words(1), wanted = 0;
    for (const void *image : {(const void *)lone_kernel_cubin, (const void *)KERNELS_PTX}) {
        Gate gate;
        CUlibrary library;
        fold_with(load_fold_word(&library, image), word, 2);
        gate.hold(new_stream());
        CUkernel kernel = load_fold_word(&library, image);
        gate.open();
        fold_with(kernel, word, 3);
        wanted = folded(folded(wanted, 2), 3);
    }
    EXPECT_EQ(read_word(word), wanted);
}
