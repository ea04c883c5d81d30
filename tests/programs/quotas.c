// quotas ROUTE...: under a quota, takes memory by each route until it is refused. The route passes
// if NVML's figure is then near the quota and within it, and the memory comes back afterwards.
#include <cuda.h>
#include <dlfcn.h>
#include <nvml.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/numbers.h"

#define STEP (32 * MIB)
#define TAKE_LIMIT 20000
#define LEEWAY (3 * STEP)
#define TRY(call)                                                                                  \
    do {                                                                                           \
        CUresult tried = (call);                                                                   \
        if (tried)                                                                                 \
            return tried;                                                                          \
    } while (0)

static const CUmemAllocationProp on_device = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                              .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
static CUcontext primary;
static size_t quota;
static size_t turn;

// Zero where NVML does not show this process.
static size_t nvml_figure(void)
{
    static nvmlDevice_t device;
    static nvmlProcessInfo_t infos[256];
    void *nvml = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
    if (!nvml)
        return 0;
    __typeof__(nvmlInit_v2) *init = dlsym(nvml, "nvmlInit_v2");
    __typeof__(nvmlDeviceGetHandleByIndex_v2) *get = dlsym(nvml, "nvmlDeviceGetHandleByIndex_v2");
    __typeof__(nvmlDeviceGetComputeRunningProcesses_v3) *list =
        dlsym(nvml, "nvmlDeviceGetComputeRunningProcesses_v3");
    unsigned count = COUNT_OF(infos);
    if ((!device && (init() || get(0, &device))) || list(device, &count, infos))
        return 0;
    for (unsigned i = 0; i < count; i++)
        if (infos[i].pid == (unsigned)getpid())
            return infos[i].usedGpuMemory;
    return 0;
}

static size_t charged(void)
{
    size_t available = 0;
    cuMemGetInfo(&available, &quota);
    return quota - available;
}

static CUresult take_plain(CUdeviceptr *made)
{
    return cuMemAlloc(made, STEP);
}

static CUresult take_small(CUdeviceptr *made)
{
    return cuMemAlloc(made, 1 + hash_word(1, turn) % (200 * KIB));
}

// Each leaves most of a granule unused.
static CUresult take_awkward(CUdeviceptr *made)
{
    return cuMemAlloc(made, (turn % 2 + 1) * MIB + 1);
}

static CUresult take_pitched(CUdeviceptr *made)
{
    size_t pitch;
    return cuMemAllocPitch(made, &pitch, 4, STEP / 512, 4);
}

static CUresult take_async(CUdeviceptr *made)
{
    return cuMemAllocAsync(made, 12 * MIB, NULL);
}

static CUresult give_async(CUdeviceptr start)
{
    TRY(cuMemFreeAsync(start, NULL));
    return cuStreamSynchronize(NULL);
}

// Plain memory, while a pool keeps what it was given back.
static CUresult take_after_pool(CUdeviceptr *made)
{
    CUmemoryPool pool;
    cuuint64_t threshold = UINT64_MAX;
    if (!turn) {
        TRY(cuDeviceGetDefaultMemPool(&pool, 0));
        TRY(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold));
        TRY(cuMemAllocAsync(made, 8 * STEP, NULL));
        TRY(give_async(*made));
    }
    return take_plain(made);
}

// Only the mapping keeps it alive.
static CUresult take_mapped(CUdeviceptr *made)
{
    CUmemGenericAllocationHandle handle;
    TRY(cuMemCreate(&handle, STEP, &on_device, 0));
    TRY(cuMemAddressReserve(made, STEP, 0, 0, 0));
    TRY(cuMemMap(*made, STEP, 0, handle, 0));
    return cuMemRelease(handle);
}

static CUresult give_mapped(CUdeviceptr start)
{
    TRY(cuMemUnmap(start, STEP));
    return cuMemAddressFree(start, STEP);
}

static CUresult take_array(CUdeviceptr *made)
{
    return cuArrayCreate((CUarray *)made,
                         &(CUDA_ARRAY_DESCRIPTOR){1025, 1025, CU_AD_FORMAT_FLOAT, 4});
}

static CUresult give_array(CUdeviceptr array)
{
    return cuArrayDestroy((CUarray)array);
}

static CUresult take_mipmap(CUdeviceptr *made)
{
    CUDA_ARRAY3D_DESCRIPTOR shape = {1024, 1024, 0, CU_AD_FORMAT_FLOAT, 4, 0};
    return cuMipmappedArrayCreate((CUmipmappedArray *)made, &shape, 8);
}

static CUresult give_mipmap(CUdeviceptr array)
{
    return cuMipmappedArrayDestroy((CUmipmappedArray)array);
}

// No node is too large alone, so only the launch can be refused.
static CUresult take_by_graph(CUdeviceptr *made)
{
    CUgraph graph;
    CUgraphNode nodes[2];
    CUgraphExec executable;
    CUDA_MEM_ALLOC_NODE_PARAMS kept = {
        .poolProps = {.allocType = on_device.type, .location = on_device.location},
        .bytesize = STEP};
    CUDA_MEM_ALLOC_NODE_PARAMS other = kept;
    TRY(cuGraphCreate(&graph, 0));
    TRY(cuGraphAddMemAllocNode(&nodes[0], graph, NULL, 0, &kept));
    TRY(cuGraphAddMemAllocNode(&nodes[1], graph, nodes, 1, &other));
    TRY(cuGraphAddMemFreeNode(&nodes[0], graph, nodes + 1, 1, other.dptr));
    TRY(cuGraphInstantiate(&executable, graph, 0));
    CUresult result = cuGraphLaunch(executable, NULL);
    TRY(cuStreamSynchronize(NULL));
    TRY(cuGraphExecDestroy(executable));
    TRY(cuGraphDestroy(graph));
    *made = kept.dptr;
    return result;
}

static CUresult give_by_graph(CUdeviceptr start)
{
    TRY(give_async(start));
    return cuDeviceGraphMemTrim(0);
}

#define PTX_HEAD ".version 7.0\n.target sm_75\n.address_size 64\n"

static CUresult take_module(CUdeviceptr *made)
{
    CUdeviceptr variable;
    TRY(cuModuleLoadData((CUmodule *)made, PTX_HEAD ".visible .global .b8 ballast[25165824];\n"));
    return cuModuleGetGlobal(&variable, NULL, (CUmodule)*made, "ballast");
}

static CUresult give_module(CUdeviceptr module)
{
    return cuModuleUnload((CUmodule)module);
}

static CUresult take_stack(CUdeviceptr *made)
{
    *made = 0;
    return cuCtxSetLimit(CU_LIMIT_STACK_SIZE, KIB + (turn + 1) * 128);
}

static CUresult give_stack(CUdeviceptr unused)
{
    (void)unused;
    return cuCtxSetLimit(CU_LIMIT_STACK_SIZE, KIB);
}

// A kernel whose local memory raises the stack size.
static CUresult take_local(CUdeviceptr *made)
{
    char text[1024];
    CUmodule module;
    CUfunction function;
    unsigned offset = 0;
    *made = 0;
    snprintf(text, sizeof text,
             PTX_HEAD ".visible .entry deep(.param .u32 at) {\n.local .align 4 .b8 room[%zu];\n"
                      ".reg .u32 r; .reg .u64 a, b;\nld.param.u32 r, [at]; cvt.u64.u32 a, r;\n"
                      "mov.u64 b, room; add.u64 b, b, a; st.local.u32 [b], r;\n"
                      "ld.local.u32 r, [room]; .reg .pred p;\n"
                      "setp.eq.u32 p, r, 77; @p trap;\nret;\n}\n",
             KIB + (turn + 1) * 256);
    TRY(cuModuleLoadData(&module, text));
    TRY(cuModuleGetFunction(&function, module, "deep"));
    CUresult result =
        cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&offset}, NULL);
    TRY(cuCtxSynchronize());
    TRY(cuModuleUnload(module));
    return result;
}

static CUresult take_heap(CUdeviceptr *made)
{
    *made = 0;
    return cuCtxSetLimit(CU_LIMIT_MALLOC_HEAP_SIZE, (turn + 1) * STEP);
}

static CUresult give_heap(CUdeviceptr unused)
{
    (void)unused;
    return cuCtxSetLimit(CU_LIMIT_MALLOC_HEAP_SIZE, 8 * MIB);
}

static CUresult take_context(CUdeviceptr *made)
{
    CUdeviceptr owned;
    TRY(cuCtxCreate((CUcontext *)made, NULL, 0, 0));
    cuMemAlloc(&owned, 4 * STEP); // for the context's end to free
    return cuCtxSetCurrent(primary);
}

static CUresult give_context(CUdeviceptr context)
{
    return cuCtxDestroy((CUcontext)context);
}

static const struct route {
    const char *name;
    CUresult (*take)(CUdeviceptr *made);
    CUresult (*give)(CUdeviceptr made);
    size_t shortfall; // that is allowed, beyond the leeway
} routes[] = {
    {"plain", take_plain, cuMemFree, 0},
    {"small", take_small, cuMemFree, 0},
    {"awkward", take_awkward, cuMemFree, 0},
    {"pitched", take_pitched, cuMemFree, 0},
    {"async", take_async, give_async, 0},
    {"after-pool", take_after_pool, cuMemFree, 0},
    {"mapped", take_mapped, give_mapped, 0},
    {"array", take_array, give_array, 0},
    {"mipmap", take_mipmap, give_mipmap, 0},
    {"graph", take_by_graph, give_by_graph, 0},
    {"module", take_module, give_module, 0},
    {"stack", take_stack, give_stack, 0},
    {"local", take_local, give_stack, 0},
    {"heap", take_heap, give_heap, 0},
    {"context", take_context, give_context, 528 * MIB},
};

static bool try_route(const struct route *route)
{
    static CUdeviceptr taken[TAKE_LIMIT];
    size_t before = charged();
    int64_t began = clock_ns();
    CUresult refusal = CUDA_SUCCESS;
    for (turn = 0; turn < TAKE_LIMIT && !(refusal = route->take(&taken[turn])); turn++)
        if (turn % 16 == 15 && route->take != take_small && nvml_figure() > 2 * quota)
            break;
    int64_t took = clock_ns() - began;
    size_t figure = nvml_figure();
    size_t full = charged();
    CUresult fault = CUDA_SUCCESS;
    for (size_t i = 0; i < turn && !fault; i++)
        fault = route->give(taken[i]);
    size_t after = charged();
    bool passed = refusal == CUDA_ERROR_OUT_OF_MEMORY && !fault && figure <= quota &&
                  full + LEEWAY + route->shortfall >= quota && after <= before + STEP / 2;
    printf("%s %s: error %d after %zu in %d ms; of %zu MiB, NVML %zu, charged %zu; before %zu, "
           "after %zu (error %d)\n",
           passed ? "ok" : "FAILED", route->name, refusal, turn, (int)(took / NS_PER_MS),
           quota / MIB, figure / MIB, full / MIB, before / MIB, after / MIB, fault);
    fflush(stdout);
    return passed;
}

int main(int argc, char **argv)
{
    CUresult result = cuInit(0);
    if (result || (result = cuDevicePrimaryCtxRetain(&primary, 0)) ||
        (result = cuCtxSetCurrent(primary))) {
        printf("FAILED to start: error %d\n", result);
        return EXIT_FAILURE;
    }
    bool passed = true;
    for (int i = 1; i < argc; i++)
        for (const struct route *route = routes; route < routes + COUNT_OF(routes); route++)
            if (strcmp(argv[i], route->name) == 0)
                passed &= try_route(route);
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
