#include "protocol/arguments.h"
#include "worker/api/codecs.h"
#include "worker/core/driver.h"
#include "worker/policy/guard/guard.h"

struct launch {
    CUfunction function;
    CUlaunchConfig *config;
    void **listed;
    void **extra;
};

void take_kernel_arguments(struct request *request, CUfunction function, void ***listed,
                           void ***extra)
{
    struct arguments arguments = take_arguments(&request->in);
    request->in.failed |= !guard_arguments_fit(function, &arguments);
    void **pointers = request_scratch(request, arguments_pointer_bytes(&arguments));
    *listed = *extra = NULL;
    if (pointers)
        arguments_point(&arguments, pointers, listed, extra);
}

CUlaunchConfig *take_launch_config(struct request *request)
{
    CUlaunchConfig *config = take_blob(&request->in, sizeof *config);
    if (config)
        config->attrs = take_blob(&request->in, config->numAttrs * sizeof *config->attrs);
    return config;
}

static bool take_launch(struct request *request, struct launch *launch)
{
    launch->function = (CUfunction)take_word(&request->in);
    launch->config = take_launch_config(request);
    take_kernel_arguments(request, launch->function, &launch->listed, &launch->extra);
    return request_is_whole(request) && launch->config;
}

CUresult serve_cuLaunchKernel(struct request *request)
{
    struct launch launch;
    if (!take_launch(request, &launch))
        return CUDA_ERROR_INVALID_VALUE;
    const CUlaunchConfig *c = launch.config;
    return driver->cuLaunchKernel(launch.function, c->gridDimX, c->gridDimY, c->gridDimZ,
                                  c->blockDimX, c->blockDimY, c->blockDimZ, c->sharedMemBytes,
                                  c->hStream, launch.listed, launch.extra);
}

CUresult serve_cuLaunchCooperativeKernel(struct request *request)
{
    struct launch launch;
    if (!take_launch(request, &launch))
        return CUDA_ERROR_INVALID_VALUE;
    const CUlaunchConfig *c = launch.config;
    return driver->cuLaunchCooperativeKernel(launch.function, c->gridDimX, c->gridDimY, c->gridDimZ,
                                             c->blockDimX, c->blockDimY, c->blockDimZ,
                                             c->sharedMemBytes, c->hStream, launch.listed);
}

// The attributes go back, since the driver returns a device-updatable node through one.
CUresult serve_cuLaunchKernelEx(struct request *request)
{
    struct launch launch;
    if (!take_launch(request, &launch))
        return CUDA_ERROR_INVALID_VALUE;
    const CUlaunchConfig *c = launch.config;
    CUresult result = driver->cuLaunchKernelEx(c, launch.function, launch.listed, launch.extra);
    put_blob(&request->reply, c->attrs, c->numAttrs * sizeof *c->attrs);
    return result;
}

CUDA_LAUNCH_PARAMS *take_launch_list(struct request *request, unsigned count)
{
    CUDA_LAUNCH_PARAMS *list = take_blob(&request->in, count * sizeof *list);
    void **extra;
    for (unsigned i = 0; list && i < count; i++)
        take_kernel_arguments(request, list[i].function, &list[i].kernelParams, &extra);
    return list;
}
