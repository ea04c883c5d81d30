// Contexts other than primary ones, and each thread's stack of current contexts.
#include "client/api/contexts.h"

#include <stdlib.h>

#include "base/handle_map.h"
#include "base/log.h"
#include "client/api/context_ends.h"
#include "client/api/primary_contexts.h"
#include "client/hostmem/host_pools.h"
#include "client/rpc/call.h"
#include "client/rpc/waits.h"
#include "client/state/streams.h"

static struct handle_map green_contexts; // handle -> the record of its CUcontext

static CUresult add_usable(CUcontext handle, CUdevice device, unsigned flags,
                           struct context **context)
{
    state_lock();
    *context = context_add(handle, device);
    if (*context) {
        (*context)->references = 1;
        (*context)->synchronous = flags & CU_CTX_SYNC_MEMOPS;
        (*context)->usable = true;
    }
    state_unlock();
    host_files_after_context_change();
    return *context ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

// A handle may also come from a query, so the driver is asked about one that is not known.
static CUresult look_up(CUcontext handle, struct context **context)
{
    if (this_thread.context && this_thread.context->handle == handle &&
        !this_thread.context->destroyed) {
        *context = this_thread.context;
        return CUDA_SUCCESS;
    }
    state_lock();
    *context = context_find(handle);
    state_unlock();
    if (*context)
        return CUDA_SUCCESS;
    CUdevice device;
    unsigned flags;
    CUresult result = rpc_cvDescribeContext(handle, &device, &flags);
    return result ? result : add_usable(handle, device, flags, context);
}

static CUresult push(struct context *context)
{
    struct thread *thread = &this_thread;
    if (thread->context) {
        struct context **below = realloc(thread->below, (thread->depth + 1) * sizeof(void *));
        if (!below)
            return CUDA_ERROR_OUT_OF_MEMORY;
        if (!thread->below)
            thread_watch_exit();
        thread->below = below;
        below[thread->depth++] = thread->context;
    }
    thread->context = context;
    return CUDA_SUCCESS;
}

static void pop(void)
{
    struct thread *thread = &this_thread;
    thread->context = thread->depth ? thread->below[--thread->depth] : NULL;
}

CUresult client_cuCtxGetCurrent(CUcontext *handle)
{
    if (!connection_started())
        return CUDA_ERROR_NOT_INITIALIZED;
    if (!handle)
        return CUDA_ERROR_INVALID_VALUE;
    *handle = this_thread.context ? this_thread.context->handle : NULL;
    return CUDA_SUCCESS;
}

CUresult client_cuCtxSetCurrent(CUcontext handle)
{
    if (!connection_started())
        return CUDA_ERROR_NOT_INITIALIZED;
    if (!handle) {
        pop();
        return CUDA_SUCCESS;
    }
    struct context *context;
    CUresult result = look_up(handle, &context);
    if (!result)
        this_thread.context = context;
    return result;
}

CUresult client_cuCtxPushCurrent_v2(CUcontext handle)
{
    if (!connection_started())
        return CUDA_ERROR_NOT_INITIALIZED;
    struct context *context;
    CUresult result = handle ? look_up(handle, &context) : CUDA_ERROR_INVALID_VALUE;
    return result ? result : push(context);
}

CUresult client_cuCtxPopCurrent_v2(CUcontext *handle)
{
    if (!connection_started())
        return CUDA_ERROR_NOT_INITIALIZED;
    if (!this_thread.context)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (handle)
        *handle = this_thread.context->handle;
    pop();
    return CUDA_SUCCESS;
}

CUresult client_cuCtxGetDevice(CUdevice *device)
{
    const struct context *context = this_thread.context;
    if (!device || (context && !context->usable) || !may_shortcut())
        return rpc_cuCtxGetDevice(device);
    if (!context)
        return CUDA_ERROR_INVALID_CONTEXT;
    *device = context->device;
    return CUDA_SUCCESS;
}

// A null handle means the current context.
static bool is_current(CUcontext handle)
{
    return !handle || (this_thread.context && this_thread.context->handle == handle);
}

CUresult client_cuCtxGetDevice_v2(CUdevice *device, CUcontext handle)
{
    return is_current(handle) ? client_cuCtxGetDevice(device)
                              : rpc_cuCtxGetDevice_v2(device, handle);
}

CUresult context_check_current(void)
{
    CUdevice device;
    return client_cuCtxGetDevice(&device);
}

CUresult client_cuCtxSynchronize(void)
{
    return host_pools_after_wait(context_await());
}

CUresult client_cuCtxSynchronize_v2(CUcontext handle)
{
    return is_current(handle) ? client_cuCtxSynchronize() : rpc_cuCtxSynchronize_v2(handle);
}

CUresult client_cuCtxSetFlags(unsigned flags)
{
    CUresult result = rpc_cuCtxSetFlags(flags);
    if (!result)
        this_thread.context->synchronous = flags & CU_CTX_SYNC_MEMOPS;
    if (!result && this_thread.context->primary)
        primary_context_refresh(this_thread.context->device, 0);
    return result;
}

static CUresult push_created(CUresult result, const CUcontext *handle, unsigned flags,
                             CUdevice device)
{
    struct context *context;
    if (!result)
        result = add_usable(*handle, device, flags, &context);
    return result ? result : push(context);
}

CUresult client_cuCtxCreate(CUcontext *handle, unsigned flags, CUdevice device)
{
    CUresult result = push_created(rpc_cuCtxCreate(handle, flags, device), handle, flags, device);
    if (!result)
        log_once(LOG_WARN,
                 "the program called version 1 of cuCtxCreate, whose contexts give "
                 "CUDA_ERROR_INVALID_CONTEXT in newer calls; bind cuCtxCreate_v2 instead");
    return result;
}

CUresult client_cuCtxCreate_v2(CUcontext *handle, unsigned flags, CUdevice device)
{
    return push_created(rpc_cuCtxCreate_v2(handle, flags, device), handle, flags, device);
}

CUresult client_cuCtxCreate_v3(CUcontext *handle, CUexecAffinityParam *affinities, int count,
                               unsigned flags, CUdevice device)
{
    return push_created(rpc_cuCtxCreate_v3(handle, affinities, count, flags, device), handle, flags,
                        device);
}

CUresult client_cuCtxCreate_v4(CUcontext *handle, CUctxCreateParams *parameters, unsigned flags,
                               CUdevice device)
{
    return push_created(rpc_cuCtxCreate_v4(handle, parameters, flags, device), handle, flags,
                        device);
}

static CUresult end(CUcontext handle, CUresult (*send)(CUcontext))
{
    state_lock();
    struct context *context = context_find(handle);
    state_unlock();
    if (context && context->destroyed)
        return CUDA_ERROR_CONTEXT_IS_DESTROYED;
    if (!context || context->primary || context->green)
        return send(handle);
    context_before_end(context);
    CUresult result = send(handle);
    context->usable = result != CUDA_SUCCESS;
    if (result)
        return result;
    context->destroyed = true;
    if (this_thread.context == context)
        pop();
    context_after_end(context);
    return CUDA_SUCCESS;
}

CUresult client_cuCtxDestroy_v2(CUcontext handle)
{
    return connection_started() ? end(handle, rpc_cuCtxDestroy_v2) : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult client_cuCtxAttach(CUcontext *handle, unsigned flags)
{
    CUresult result = rpc_cuCtxAttach(handle, flags);
    state_lock();
    if (!result && !this_thread.context->primary)
        this_thread.context->references++;
    state_unlock();
    return result;
}

CUresult client_cuCtxDetach(CUcontext handle)
{
    struct context *context = this_thread.context;
    if (!connection_started() || !context || context->handle != handle || context->primary)
        return rpc_cuCtxDetach(handle);
    state_lock();
    bool last = context->references == 1;
    context->references -= !last;
    state_unlock();
    return last ? end(handle, rpc_cuCtxDetach) : rpc_cuCtxDetach(handle);
}

CUresult client_cuGreenCtxCreate(CUgreenCtx *green, CUdevResourceDesc resources, CUdevice device,
                                 unsigned flags)
{
    CUresult result = rpc_cuGreenCtxCreate(green, resources, device, flags);
    if (result)
        return result;
    primary_context_refresh(device, 1);
    CUcontext handle;
    struct context *context;
    if (!rpc_cuCtxFromGreenCtx(&handle, *green) && !add_usable(handle, device, 0, &context)) {
        state_lock();
        context->green = true;
        handle_map_put(&green_contexts, (uintptr_t)*green, context);
        state_unlock();
    }
    return CUDA_SUCCESS;
}

CUresult client_cuGreenCtxStreamCreate(CUstream *stream, CUgreenCtx green, unsigned flags,
                                       int priority)
{
    state_lock();
    struct context *context = handle_map_get(&green_contexts, (uintptr_t)green);
    state_unlock();
    return stream_track(rpc_cuGreenCtxStreamCreate(stream, green, flags, priority), stream, flags,
                        context);
}

// Its memory and modules belong to the primary context, and stay.
CUresult client_cuGreenCtxDestroy(CUgreenCtx green)
{
    if (!connection_started())
        return CUDA_ERROR_NOT_INITIALIZED;
    state_lock();
    struct context *context = handle_map_take(&green_contexts, (uintptr_t)green);
    state_unlock();
    if (context)
        context_before_end(context);
    CUresult result = rpc_cuGreenCtxDestroy(green);
    if (context && !result) {
        context->destroyed = true;
        if (this_thread.context == context)
            pop();
        primary_context_refresh(context->device, -1);
    }
    return result;
}
