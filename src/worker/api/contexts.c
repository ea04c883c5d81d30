
// Contexts, and what belongs to the calling thread.
#include "worker/api/codecs.h"
#include "worker/objects/lifetimes.h"

#define WARM_DEVICE 0

// The worker's own reference to a warm primary context, until the client's first one replaces it.
static atomic_bool holds_warm_context;

CUresult contexts_warm_up(void)
{
    CUcontext context;
    CUresult result = driver->cuInit(0);
    if (!result)
        result = driver->cuDevicePrimaryCtxRetain(&context, WARM_DEVICE);
    holds_warm_context = !result;
    return result;
}

// Returns the device.
static CUdevice drop_warm_reference(CUdevice device)
{
    if (device == WARM_DEVICE && atomic_exchange(&holds_warm_context, false))
        driver->cuDevicePrimaryCtxRelease_v2(device);
    return device;
}

CUresult worker_cvPrimaryContext(CUcontext *context, CUdevice device)
{
    return context ? primary_context_find(context, device) : CUDA_ERROR_INVALID_VALUE;
}

CUresult worker_cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    CUresult result = driver->cuDevicePrimaryCtxRetain(context, device);
    if (!result)
        drop_warm_reference(device);
    return result;
}

CUresult worker_cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active)
{
    CUresult result = driver->cuDevicePrimaryCtxGetState(device, flags, active);
    if (!result && active && device == WARM_DEVICE && holds_warm_context)
        *active = 0;
    return result;
}

CUresult worker_cuDevicePrimaryCtxRelease(CUdevice device)
{
    return driver->cuDevicePrimaryCtxRelease(drop_warm_reference(device));
}

CUresult worker_cuDevicePrimaryCtxRelease_v2(CUdevice device)
{
    return driver->cuDevicePrimaryCtxRelease_v2(drop_warm_reference(device));
}

CUresult worker_cuDevicePrimaryCtxReset(CUdevice device)
{
    return driver->cuDevicePrimaryCtxReset(drop_warm_reference(device));
}

CUresult worker_cuDevicePrimaryCtxReset_v2(CUdevice device)
{
    return driver->cuDevicePrimaryCtxReset_v2(drop_warm_reference(device));
}

// Creation pushes the new context, but the stack is the client's to keep.
static CUresult pop_created(CUresult result)
{
    CUcontext created;
    if (!result)
        driver->cuCtxPopCurrent_v2(&created);
    return result;
}

CUresult worker_cuCtxCreate(CUcontext *context, unsigned flags, CUdevice device)
{
    return pop_created(driver->cuCtxCreate(context, flags, device));
}

CUresult worker_cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device)
{
    return pop_created(driver->cuCtxCreate_v2(context, flags, device));
}

CUresult worker_cuCtxCreate_v3(CUcontext *context, CUexecAffinityParam *affinities, int count,
                               unsigned flags, CUdevice device)
{
    return pop_created(driver->cuCtxCreate_v3(context, affinities, count, flags, device));
}

CUresult worker_cuCtxCreate_v4(CUcontext *context, CUctxCreateParams *parameters, unsigned flags,
                               CUdevice device)
{
    return pop_created(driver->cuCtxCreate_v4(context, parameters, flags, device));
}

CUctxCreateParams *take_context_parameters(struct request *request)
{
    CUctxCreateParams *parameters = take_blob(&request->in, sizeof *parameters);
    if (parameters) {
        parameters->cigParams = NULL;
        parameters->execAffinityParams =
            take_blob(&request->in, mul_sat((uint64_t)parameters->numExecAffinityParams,
                                            sizeof(CUexecAffinityParam)));
    }
    return parameters;
}

CUresult worker_cvDescribeContext(CUcontext context, CUdevice *device, unsigned *flags)
{
    CUresult result = context_enter(context);
    if (!result)
        result = driver->cuCtxGetDevice(device);
    return result ? result : driver->cuCtxGetFlags(flags);
}

CUresult worker_cvCreateEvents(CUevent *events, unsigned count, unsigned flags)
{
    for (unsigned made = 0; events && made < count; made++) {
        CUresult result = driver->cuEventCreate(&events[made], flags);
        if (result) {
            while (made--)
                driver->cuEventDestroy_v2(events[made]);
            return result;
        }
    }
    return CUDA_SUCCESS;
}

CUresult worker_cvCreateStreams(CUstream *streams, unsigned count, unsigned flags, int priority)
{
    for (unsigned made = 0; streams && made < count; made++) {
        CUresult result = driver->cuStreamCreateWithPriority(&streams[made], flags, priority);
        if (result) {
            while (made--)
                driver->cuStreamDestroy_v2(streams[made]);
            return result;
        }
    }
    return CUDA_SUCCESS;
}

CUresult serve_cuEventDestroy_v2(struct request *request)
{
    CUevent event = (CUevent)take_word(&request->in);
    return request_is_whole(request) ? driver->cuEventDestroy_v2(event) : CUDA_ERROR_INVALID_VALUE;
}

CUresult worker_cvRenewChannel(void)
{
    serving.ends_thread = true;
    return CUDA_SUCCESS;
}
