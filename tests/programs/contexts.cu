// Contexts, through the driver API alone.
#include <cudaTypedefs.h>
#include <dlfcn.h>

#include "cases.h"
#include "kernels_ptx.h"

// A module in the current context, whose variable shows which launches reached it.
struct Tally {
    CUfunction function;
    CUdeviceptr total;

    Tally()
    {
        CUmodule module;
        OK(cuModuleLoadData(&module, KERNELS_PTX));
        OK(cuModuleGetFunction(&function, module, "add_to_each"));
        OK(cuModuleGetGlobal(&total, nullptr, module, "device_total"));
    }

    void add(uint32_t amount)
    {
        uint32_t count = 1;
        void *arguments[] = {&total, &count, &amount};
        OK(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr));
    }

    uint32_t added() const
    {
        uint32_t value;
        OK(cuMemcpyDtoH(&value, total, sizeof value));
        return value - 1000;
    }
};

static CUcontext current()
{
    CUcontext context;
    OK(cuCtxGetCurrent(&context));
    return context;
}

static CUcontext new_context()
{
    CUcontext context;
    OK(cuInit(0));
    OK(cuCtxCreate(&context, nullptr, 0, 0));
    return context;
}

static bool primary_is_active()
{
    unsigned flags;
    int active;
    OK(cuDevicePrimaryCtxGetState(0, &flags, &active));
    return active;
}

// cuda.h hides the older versions behind macros.
template <class Function> static Function exported(const char *symbol)
{
    void *function = dlsym(RTLD_DEFAULT, symbol);
    EXPECT(function);
    return (Function)function;
}

static void use_and_destroy(CUcontext context, unsigned wanted_flags)
{
    unsigned flags;
    EXPECT(current() == context);
    OK(cuCtxGetFlags(&flags));
    EXPECT_EQ(flags & CU_CTX_SCHED_MASK, wanted_flags);
    Tally tally;
    tally.add(4);
    EXPECT_EQ(tally.added(), 4);
    OK(cuCtxDestroy(context));
    EXPECT(!current());
}

CASE(only_the_version_is_known_before_init)
{
    int number;
    const char *name;
    OK(cuDriverGetVersion(&number));
    EXPECT(number >= 13000);
    OK(cuGetErrorName(CUDA_ERROR_NOT_READY, &name));
    EXPECT(strcmp(name, "CUDA_ERROR_NOT_READY") == 0);
    EXPECT_EQ(cuDeviceGetCount(&number), CUDA_ERROR_NOT_INITIALIZED);
    EXPECT_EQ(cuInit(1), CUDA_ERROR_INVALID_VALUE);
    OK(cuInit(0));
    OK(cuDeviceGetCount(&number));
    EXPECT(!current() && !primary_is_active());
}

CASE(modern_versions_of_create_give_working_contexts)
{
    CUcontext context;
    OK(cuInit(0));
    OK(exported<PFN_cuCtxCreate_v3020>("cuCtxCreate_v2")(&context, CU_CTX_SCHED_SPIN, 0));
    use_and_destroy(context, CU_CTX_SCHED_SPIN);
    OK(exported<PFN_cuCtxCreate_v11040>("cuCtxCreate_v3")(&context, nullptr, 0, CU_CTX_SCHED_YIELD,
                                                          0));
    use_and_destroy(context, CU_CTX_SCHED_YIELD);
    OK(cuCtxCreate(&context, nullptr, CU_CTX_SCHED_BLOCKING_SYNC, 0));
    use_and_destroy(context, CU_CTX_SCHED_BLOCKING_SYNC);
    EXPECT_EQ(cuCtxCreate(&context, nullptr, 0, 1000), CUDA_ERROR_INVALID_DEVICE);
}

ACTOR(use_first_version_contexts)
{
    OK(cuInit(0));
    for (int round = 0; round < 2; round++) {
        CUcontext context;
        CUdeviceptr memory;
        OK(exported<PFN_cuCtxCreate_v3020>("cuCtxCreate")(&context, 0, 0));
        EXPECT(current() == context);
        EXPECT_EQ(cuMemAlloc(&memory, 64), CUDA_ERROR_INVALID_CONTEXT);
        EXPECT_EQ(cuMemAlloc(&memory, 64), CUDA_ERROR_INVALID_CONTEXT);
        OK(cuCtxDestroy(context));
    }
    use_and_destroy(new_context(), CU_CTX_SCHED_AUTO);
}

CASE(calls_go_to_the_top_of_the_stack)
{
    CUcontext lower = new_context(), popped;
    Tally in_lower;
    CUcontext upper = new_context();
    Tally in_upper;
    for (int round = 0; round < 20; round++) {
        in_upper.add(1);
        OK(cuCtxPopCurrent(&popped));
        EXPECT(popped == upper && current() == lower);
        in_lower.add(10);
        OK(cuCtxPushCurrent(upper));
    }
    EXPECT_EQ(in_upper.added(), 20);
    OK(cuCtxDestroy(upper));
    EXPECT_EQ(in_lower.added(), 200);
    OK(cuCtxPopCurrent(&popped));
    CUdeviceptr memory;
    EXPECT_EQ(cuCtxPopCurrent(&popped), CUDA_ERROR_INVALID_CONTEXT);
    EXPECT_EQ(cuMemAlloc(&memory, 64), CUDA_ERROR_INVALID_CONTEXT);
}

CASE(threads_have_their_own_current_context)
{
    CUcontext own = new_context();
    for (int wave = 0; wave < 3; wave++) // later threads take over the channels of earlier ones
        in_threads(4, [](int id) {
            EXPECT(!current());
            CUcontext context = new_context();
            Tally tally;
            for (int i = 0; i < 50; i++)
                tally.add(id);
            EXPECT_EQ(tally.added(), 50 * id);
            if (id % 2)
                OK(cuCtxDestroy(context));
        });
    EXPECT(current() == own);
}

CASE(a_context_that_other_threads_destroy_says_so)
{
    CUcontext context = new_context();
    CUdeviceptr memory;
    CUstream stream;
    OK(cuMemAlloc(&memory, 64));
    in_another_thread([&] { OK(cuCtxDestroy(context)); });
    EXPECT_EQ(cuMemAlloc(&memory, 64), CUDA_ERROR_CONTEXT_IS_DESTROYED);
    EXPECT_EQ(cuStreamCreate(&stream, 0), CUDA_ERROR_CONTEXT_IS_DESTROYED);
    EXPECT_EQ(cuCtxSynchronize(), CUDA_ERROR_CONTEXT_IS_DESTROYED);
}

CASE(the_primary_context_lives_while_it_is_retained)
{
    CUcontext first, second;
    CUdeviceptr memory;
    unsigned type;
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&first, 0));
    OK(cuDevicePrimaryCtxRetain(&second, 0));
    EXPECT(first == second && !current());
    OK(cuCtxSetCurrent(first));
    OK(cuMemAlloc(&memory, 8 * MIB));
    OK(cuCtxSetCurrent(nullptr));
    OK(cuDevicePrimaryCtxRelease(0));
    EXPECT(primary_is_active());
    OK(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, memory));
    OK(cuDevicePrimaryCtxRelease(0));
    EXPECT(!primary_is_active());
    EXPECT(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, memory) != CUDA_SUCCESS);
    EXPECT_EQ(cuDevicePrimaryCtxRelease(0), CUDA_ERROR_INVALID_CONTEXT);
}

CASE(a_reset_spares_other_contexts_and_the_count)
{
    CUcontext primary, again;
    new_context();
    Tally tally;
    tally.add(7);
    OK(cuDevicePrimaryCtxRetain(&primary, 0));
    OK(cuDevicePrimaryCtxReset(0));
    EXPECT(!primary_is_active());
    EXPECT_EQ(tally.added(), 7);
    OK(cuDevicePrimaryCtxRetain(&again, 0));
    EXPECT(again == primary && primary_is_active());
    OK(cuDevicePrimaryCtxRelease(0));
    OK(cuDevicePrimaryCtxRelease(0));
    EXPECT_EQ(cuDevicePrimaryCtxRelease(0), CUDA_ERROR_INVALID_CONTEXT);
}

CASE(limits_belong_to_their_context)
{
    size_t usual, limit;
    CUcontext first = new_context();
    OK(cuCtxGetLimit(&usual, CU_LIMIT_MALLOC_HEAP_SIZE));
    OK(cuCtxSetLimit(CU_LIMIT_MALLOC_HEAP_SIZE, 2 * usual));
    new_context();
    OK(cuCtxGetLimit(&limit, CU_LIMIT_MALLOC_HEAP_SIZE));
    EXPECT_EQ(limit, usual);
    OK(cuCtxSetCurrent(first));
    OK(cuCtxGetLimit(&limit, CU_LIMIT_MALLOC_HEAP_SIZE));
    EXPECT_EQ(limit, 2 * usual);
}

// Pinned memory goes with the context that allocated it, and with no other.
CASE(pinned_memory_outlives_another_context)
{
    CUcontext doomed = new_context();
    uint32_t *lost, *kept;
    OK(cuMemAllocHost((void **)&lost, 64));
    new_context();
    OK(cuMemAllocHost((void **)&kept, 64));
    Tally tally;
    OK(cuCtxDestroy(doomed));
    *kept = 5;
    tally.total = (CUdeviceptr)kept;
    tally.add(1);
    OK(cuCtxSynchronize());
    EXPECT_EQ(*kept, 6);
    OK(cuMemFreeHost(kept));
}
