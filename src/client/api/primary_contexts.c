#include "client/api/primary_contexts.h"

#include "client/api/context_ends.h"
#include "client/hostmem/host_files.h"
#include "client/rpc/call.h"
#include "tables/export_tables.h"

#define DEVICE_LIMIT 256
#define STATE_KNOWN ((uint64_t)1 << 33)
#define STATE_ACTIVE ((uint64_t)1 << 32)

// Taken before the state lock. It makes a count and the call that changes it one step. Destructors
// that run under it may call back in.
static pthread_mutex_t life_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct context *_Atomic primaries[DEVICE_LIMIT];
static _Atomic uint64_t states[DEVICE_LIMIT]; // cuDevicePrimaryCtxGetState's flags and activity

static CUresult primary_of(CUdevice device, struct context **context)
{
    if (!connection_started())
        return CUDA_ERROR_NOT_INITIALIZED;
    if (device < 0 || device >= DEVICE_LIMIT)
        return CUDA_ERROR_INVALID_DEVICE;
    if ((*context = primaries[device]))
        return CUDA_SUCCESS;
    CUcontext handle;
    CUresult result = rpc_cvPrimaryContext(&handle, device);
    if (result)
        return result;
    state_lock();
    if (!(*context = primaries[device]) && (*context = context_add(handle, device))) {
        (*context)->primary = true;
        primaries[device] = *context;
    }
    state_unlock();
    return *context ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult tables_primary_context(CUcontext *handle, CUdevice device)
{
    struct context *context;
    CUresult result = primary_of(device, &context);
    if (!result)
        *handle = context->handle;
    return result;
}

// Needs the life lock.
static void learn_state(struct context *context)
{
    unsigned flags;
    int active;
    if (rpc_cuDevicePrimaryCtxGetState(context->device, &flags, &active)) {
        states[context->device] = 0;
        return;
    }
    states[context->device] = STATE_KNOWN | (active ? STATE_ACTIVE : 0) | flags;
    context->synchronous = flags & CU_CTX_SYNC_MEMOPS;
    context->usable = active;
    host_files_after_context_change();
}

CUresult client_cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active)
{
    struct context *context;
    if (!flags || !active || !may_shortcut() || primary_of(device, &context))
        return rpc_cuDevicePrimaryCtxGetState(device, flags, active);
    uint64_t state = states[device];
    if (!state) {
        pthread_mutex_lock(&life_lock);
        learn_state(context);
        state = states[device];
        pthread_mutex_unlock(&life_lock);
    }
    *flags = (unsigned)state;
    *active = (state & STATE_ACTIVE) != 0;
    return state ? CUDA_SUCCESS : rpc_cuDevicePrimaryCtxGetState(device, flags, active);
}

CUresult client_cuDevicePrimaryCtxRetain(CUcontext *handle, CUdevice device)
{
    struct context *context;
    CUresult result = primary_of(device, &context);
    if (result)
        return result;
    pthread_mutex_lock(&life_lock);
    result = rpc_cuDevicePrimaryCtxRetain(handle, device);
    context->references += !result;
    if (!result && !context->usable)
        learn_state(context);
    pthread_mutex_unlock(&life_lock);
    return result;
}

void primary_context_refresh(CUdevice device, int change)
{
    struct context *context;
    if (primary_of(device, &context))
        return;
    pthread_mutex_lock(&life_lock);
    bool was_usable = context->usable;
    context->references += change;
    learn_state(context);
    if (was_usable && !context->usable) {
        context_before_end(context);
        context_after_end(context);
    }
    pthread_mutex_unlock(&life_lock);
}

// A reset ends the context but keeps its references.
static CUresult let_go(CUdevice device, CUresult (*send)(CUdevice), bool resets)
{
    struct context *context;
    CUresult result = primary_of(device, &context);
    if (result)
        return result;
    pthread_mutex_lock(&life_lock);
    bool ends = resets || context->references == 1;
    if (ends)
        context_before_end(context);
    result = send(device);
    context->references -= !result && !resets && context->references;
    if (ends)
        learn_state(context);
    if (ends && !context->usable)
        context_after_end(context);
    pthread_mutex_unlock(&life_lock);
    return result;
}

CUresult client_cuDevicePrimaryCtxRelease(CUdevice device)
{
    return let_go(device, rpc_cuDevicePrimaryCtxRelease, false);
}

CUresult client_cuDevicePrimaryCtxRelease_v2(CUdevice device)
{
    return let_go(device, rpc_cuDevicePrimaryCtxRelease_v2, false);
}

CUresult client_cuDevicePrimaryCtxReset(CUdevice device)
{
    return let_go(device, rpc_cuDevicePrimaryCtxReset, true);
}

CUresult client_cuDevicePrimaryCtxReset_v2(CUdevice device)
{
    return let_go(device, rpc_cuDevicePrimaryCtxReset_v2, true);
}

CUresult client_cuDevicePrimaryCtxSetFlags(CUdevice device, unsigned flags)
{
    CUresult result = rpc_cuDevicePrimaryCtxSetFlags(device, flags);
    primary_context_refresh(device, 0);
    return result;
}

CUresult client_cuDevicePrimaryCtxSetFlags_v2(CUdevice device, unsigned flags)
{
    CUresult result = rpc_cuDevicePrimaryCtxSetFlags_v2(device, flags);
    primary_context_refresh(device, 0);
    return result;
}
