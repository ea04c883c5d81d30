#include "worker/contexts.h"

#include "tables/export_tables.h"
#include "worker/codecs.h"
#include "worker/driver.h"
#include "worker/guard.h"
#include "worker/status.h"
#include "worker/variables.h"

#define WARM_DEVICE 0

// Counts ended contexts. A new one may get the same address, so equal handles prove nothing then.
static _Atomic uint64_t endings;
static _Thread_local uint64_t endings_seen;
static _Thread_local CUcontext entered;

// The worker's own reference to a warm primary context, until the client's first one replaces it.
static atomic_bool holds_warm_context;

CUresult context_enter(CUcontext context)
{
    uint64_t now = atomic_load_explicit(&endings, memory_order_relaxed);
    if (context == entered && (now == endings_seen || !context))
        return CUDA_SUCCESS;
    CUresult result = driver->cuCtxSetCurrent(context);
    if (!result) {
        entered = context;
        endings_seen = now;
    }
    return result;
}

CUresult contexts_warm_up(void)
{
    CUcontext context;
    CUresult result = driver->cuInit(0);
    if (!result)
        result = driver->cuDevicePrimaryCtxRetain(&context, WARM_DEVICE);
    holds_warm_context = !result;
    return result;
}

static bool take_warm_reference(CUdevice device)
{
    return device == WARM_DEVICE && atomic_exchange(&holds_warm_context, false);
}

CUresult worker_cvPrimaryContext(CUcontext *context, CUdevice device)
{
    CUresult (*const *table)(CUcontext *, CUdevice);
    CUresult result =
        driver->cuGetExportTable((const void **)&table, (const CUuuid *)RUNTIME_TABLE_ID);
    if (!context)
        return CUDA_ERROR_INVALID_VALUE;
    if (!result)
        result = table[RUNTIME_TABLE_PRIMARY_CONTEXT](context, device);
    if (!result)
        guard_note_primary_context(*context);
    return result;
}

CUresult worker_cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    CUresult result = driver->cuDevicePrimaryCtxRetain(context, device);
    if (!result && take_warm_reference(device))
        driver->cuDevicePrimaryCtxRelease_v2(device);
    return result;
}

CUresult worker_cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active)
{
    CUresult result = driver->cuDevicePrimaryCtxGetState(device, flags, active);
    if (!result && active && device == WARM_DEVICE && holds_warm_context)
        *active = 0;
    return result;
}

static CUresult note_ending(CUresult result)
{
    endings++;
    if (!result)
        status->faulted = false; // if it was another context's fault, its next call says so again
    return result;
}

static CUresult end_primary(CUresult (*end)(CUdevice), CUdevice device)
{
    if (take_warm_reference(device))
        driver->cuDevicePrimaryCtxRelease_v2(device);
    variables_pause();
    uint64_t moment = guard_moment();
    CUresult result = end(device);
    unsigned flags;
    int active = 1;
    CUcontext context = NULL;
    if (!driver->cuDevicePrimaryCtxGetState(device, &flags, &active) && !active)
        worker_cvPrimaryContext(&context, device);
    guard_empty_context(context, moment);
    variables_resume((uintptr_t)context);
    return active ? result : note_ending(result);
}

CUresult worker_cuDevicePrimaryCtxRelease(CUdevice device)
{
    return end_primary(driver->cuDevicePrimaryCtxRelease, device);
}

CUresult worker_cuDevicePrimaryCtxRelease_v2(CUdevice device)
{
    return end_primary(driver->cuDevicePrimaryCtxRelease_v2, device);
}

CUresult worker_cuDevicePrimaryCtxReset(CUdevice device)
{
    return end_primary(driver->cuDevicePrimaryCtxReset, device);
}

CUresult worker_cuDevicePrimaryCtxReset_v2(CUdevice device)
{
    return end_primary(driver->cuDevicePrimaryCtxReset_v2, device);
}

static CUresult end_context(CUresult (*end)(CUcontext), CUcontext context)
{
    variables_pause();
    CUresult result = end(context);
    driver->cuCtxGetCurrent(&entered);
    bool ended = !result && entered != context; // another attachment may keep it
    variables_resume(ended ? (uintptr_t)context : 0);
    return ended ? note_ending(result) : result;
}

CUresult worker_cuCtxDestroy_v2(CUcontext context)
{
    return end_context(driver->cuCtxDestroy_v2, context);
}

CUresult worker_cuCtxDetach(CUcontext context)
{
    return end_context(driver->cuCtxDetach, context);
}

CUresult worker_cuGreenCtxDestroy(CUgreenCtx green)
{
    CUresult result = driver->cuGreenCtxDestroy(green);
    driver->cuCtxGetCurrent(&entered);
    endings++;
    return result;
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
            take_blob(&request->in, times((uint64_t)parameters->numExecAffinityParams,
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
