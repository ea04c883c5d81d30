// Pairs of a query and a call that, by cuda.h, can change its answer. They come from the
// documentation and not from api/, so they check its `remember` and `forget`.
#include "caller/cases.h"
#include "caller/makers.h"

// The salt makes the driver's second answer differ, so a remembered first one shows.
#define ASK_AROUND(change, ...)                                                                    \
    do {                                                                                           \
        TRY(__VA_ARGS__);                                                                          \
        CHECK((change) == CUDA_SUCCESS);                                                           \
        trial.script.salt++;                                                                       \
        TRY(__VA_ARGS__);                                                                          \
    } while (0)

CASE(context_settings_are_asked_again)
{
    unsigned *flags = NEW(unsigned);
    size_t *limit = NEW(size_t);
    CUfunction function = seed_function();
    CUlimit stack = CU_LIMIT_STACK_SIZE;
    ASK_AROUND(cuCtxSetFlags(0), cuCtxGetFlags, flags);
    ASK_AROUND(cuDevicePrimaryCtxSetFlags_v2(0, 0), cuCtxGetFlags, flags);
    ASK_AROUND(cuCtxSetCacheConfig(0), cuCtxGetCacheConfig, (CUfunc_cache *)flags);
    ASK_AROUND(cuCtxSetSharedMemConfig(0), cuCtxGetSharedMemConfig, (CUsharedconfig *)flags);
    ASK_AROUND(cuCtxSetLimit(stack, 1), cuCtxGetLimit, limit, stack);
    ASK_AROUND(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL), cuCtxGetLimit,
               limit, stack);
    ASK_AROUND(cuLaunch(function), cuCtxGetLimit, limit, stack);
}

CASE(a_launch_on_several_devices_may_raise_the_stack_limit)
{
    size_t *limit = NEW(size_t);
    ASK_AROUND(cuLaunchCooperativeKernelMultiDevice(make_launch_list(2), 2, 0), cuCtxGetLimit,
               limit, CU_LIMIT_STACK_SIZE);
}

CASE(function_attributes_are_asked_again)
{
    int *value = NEW(int);
    CUfunction function = seed_function();
    CUfunction_attribute shared = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    ASK_AROUND(cuFuncSetAttribute(function, shared, 1), cuFuncGetAttribute, value, shared,
               function);
    CUfunction_attribute carveout = CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
    ASK_AROUND(cuKernelSetAttribute(carveout, 2, (CUkernel)function, 0), cuKernelGetAttribute,
               value, shared, (CUkernel)function, 0);
    ASK_AROUND(cuModuleUnload(NULL), cuFuncGetAttribute, value, shared, function);
    ASK_AROUND(cuLibraryUnload(NULL), cuFuncGetAttribute, value, shared, function);
    ASK_AROUND(cuFuncSetCacheConfig(function, 1), cuOccupancyMaxActiveBlocksPerMultiprocessor,
               value, function, 1, 0);
    ASK_AROUND(cuCtxSetCacheConfig(1), cuOccupancyMaxActiveBlocksPerMultiprocessor, value, function,
               1, 0);
}

CASE(stream_attributes_are_asked_again)
{
    int *priority = NEW(int);
    CUstream stream = seed_pointer();
    ASK_AROUND(cuStreamSetAttribute(stream, CU_STREAM_ATTRIBUTE_PRIORITY, NEW(CUstreamAttrValue)),
               cuStreamGetPriority, stream, priority);
    ASK_AROUND(cuStreamCopyAttributes(stream, NULL), cuStreamGetPriority, stream, priority);
    ASK_AROUND(cuStreamDestroy_v2(stream), cuStreamGetPriority, stream, priority);
}

CASE(pointer_attributes_follow_their_setting_and_their_end)
{
    uint64_t *value = NEW(uint64_t);
    CUdeviceptr block = 0;
    CUpointer_attribute synchronous = CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
    CHECK(cuMemAlloc_v2(&block, KIB) == CUDA_SUCCESS);
    ASK_AROUND(cuPointerSetAttribute(&(int){1}, synchronous, block), cuPointerGetAttribute, value,
               synchronous, block);
    ASK_AROUND(cuMemFree_v2(block), cuPointerGetAttribute, value, CU_POINTER_ATTRIBUTE_RANGE_SIZE,
               block);
}

CASE(pointer_attributes_follow_peer_access)
{
    uint64_t *value = NEW(uint64_t);
    CUdeviceptr block = 0;
    CUcontext owner = NULL;
    CUcontext peer = NULL;
    CUpointer_attribute access = CU_POINTER_ATTRIBUTE_ACCESS_FLAGS;
    CHECK(!cuMemAlloc_v2(&block, KIB) && !cuCtxGetCurrent(&owner));
    CHECK(!cuCtxCreate_v2(&peer, 0, 1) && !cuCtxSetCurrent(peer));
    ASK_AROUND(cuCtxEnablePeerAccess(owner, 0), cuPointerGetAttribute, value, access, block);
    ASK_AROUND(cuCtxDisablePeerAccess(owner), cuPointerGetAttribute, value, access, block);
    CUmemAccessDesc grant = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = 1},
                             CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CHECK(!cuCtxSetCurrent(owner) && !cuMemAllocAsync(&block, KIB, NULL) && !cuCtxSetCurrent(peer));
    ASK_AROUND(cuMemPoolSetAccess(NULL, &grant, 1), cuPointerGetAttribute, value, access, block);
}
