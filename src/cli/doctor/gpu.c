#include "cli/doctor/gpu.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>

// The driver compiles this for whatever GPU it has. The simulator knows the kernel by its name.
static const char kernel_source[] =
    ".version 6.0\n"
    ".target sm_50\n"
    ".address_size 64\n"
    ".visible .entry add_to_each(.param .u64 words, .param .u32 count, .param .u32 amount)\n"
    "{\n"
    "    .reg .pred beyond;\n"
    "    .reg .u32 index, block, width, limit, step, word;\n"
    "    .reg .u64 address;\n"
    "    mov.u32 index, %tid.x;\n"
    "    mov.u32 block, %ctaid.x;\n"
    "    mov.u32 width, %ntid.x;\n"
    "    mad.lo.u32 index, block, width, index;\n"
    "    ld.param.u32 limit, [count];\n"
    "    setp.ge.u32 beyond, index, limit;\n"
    "    @beyond ret;\n"
    "    ld.param.u64 address, [words];\n"
    "    mad.wide.u32 address, index, 4, address;\n"
    "    ld.param.u32 step, [amount];\n"
    "    ld.u32 word, [address];\n"
    "    add.u32 word, word, step;\n"
    "    st.u32 [address], word;\n"
    "    ret;\n"
    "}\n";

bool gpu_fail(struct gpu *gpu, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (!gpu->facts->problem[0])
        vsnprintf(gpu->facts->problem, sizeof gpu->facts->problem, format, arguments);
    va_end(arguments);
    return false;
}

bool gpu_check(struct gpu *gpu, const char *call, CUresult result)
{
    if (result == CUDA_SUCCESS)
        return true;
    const char *name = NULL;
    gpu->cuGetErrorName(result, &name);
    return gpu_fail(gpu, "%s failed with %s (%d)", call, name ? name : "an unknown error", result);
}

static void *find(struct gpu *gpu, void *library, const char *name)
{
    void *function = dlsym(library, name);
    if (!function)
        gpu_fail(gpu, "%s", dlerror());
    return function;
}

bool gpu_open(struct gpu *gpu, const char *library, struct gpu_facts *facts)
{
    *gpu = (struct gpu){.facts = facts};
    void *loaded = dlopen(library, RTLD_LAZY);
    if (!loaded)
        return gpu_fail(gpu, "%s", dlerror());
#define FIND(name) gpu->name = find(gpu, loaded, #name);
    GPU_CALLS(FIND)
#undef FIND
    CUdevice device;
    return !facts->problem[0] && GPU_CALL(gpu, cuInit, 0) &&
           GPU_CALL(gpu, cuDriverGetVersion, &facts->cuda_version) &&
           GPU_CALL(gpu, cuDeviceGetCount, &facts->device_count) &&
           GPU_CALL(gpu, cuDeviceGet, &device, 0) &&
           GPU_CALL(gpu, cuDeviceGetName, facts->name, sizeof facts->name - 1, device);
}

bool gpu_first_kernel(struct gpu *gpu)
{
    CUdevice device;
    CUcontext context;
    CUmodule module;
    // The stream is a blocking one, so it is ordered after the copy.
    return GPU_CALL(gpu, cuDeviceGet, &device, 0) &&
           GPU_CALL(gpu, cuDevicePrimaryCtxRetain, &context, device) &&
           GPU_CALL(gpu, cuCtxSetCurrent, context) &&
           GPU_CALL(gpu, cuModuleLoadData, &module, kernel_source) &&
           GPU_CALL(gpu, cuModuleGetFunction, &gpu->kernel, module, "add_to_each") &&
           GPU_CALL(gpu, cuStreamCreate, &gpu->stream, CU_STREAM_DEFAULT) &&
           GPU_CALL(gpu, cuMemAlloc_v2, &gpu->counter, sizeof gpu->launches) &&
           GPU_CALL(gpu, cuMemcpyHtoD_v2, gpu->counter, &gpu->launches, sizeof gpu->launches) &&
           gpu_launch(gpu) && gpu_wait(gpu) && gpu_check_counter(gpu);
}

bool gpu_launch(struct gpu *gpu)
{
    unsigned one = 1;
    void *arguments[] = {&gpu->counter, &one, &one};
    gpu->launches++;
    return GPU_CALL(gpu, cuLaunchKernel, gpu->kernel, 1, 1, 1, 1, 1, 1, 0, gpu->stream, arguments,
                    NULL);
}

bool gpu_wait(struct gpu *gpu)
{
    return GPU_CALL(gpu, cuStreamSynchronize, gpu->stream);
}

bool gpu_check_counter(struct gpu *gpu)
{
    unsigned counted = 0;
    if (!GPU_CALL(gpu, cuMemcpyDtoH_v2, &counted, gpu->counter, sizeof counted))
        return false;
    return counted == gpu->launches ||
           gpu_fail(gpu, "the GPU counted %u kernels of the %u launched", counted, gpu->launches);
}
