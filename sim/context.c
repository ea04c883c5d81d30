#include "context.h"

#include <stdio.h>
#include <stdlib.h>

#include "capture.h"
#include "device.h"
#include "ledger.h"
#include "queue.h"
#include "tables/export_tables.h"

#define STACK_LIMIT 32

static struct object_kind context_kind = {.size = sizeof(struct CUctx_st)};
static CUcontext primaries[SIM_DEVICE_LIMIT];

static _Thread_local CUcontext stack[STACK_LIMIT];
static _Thread_local unsigned depth;

CUcontext context_current(void)
{
    return depth ? stack[depth - 1] : NULL;
}

CUresult context_resolve(CUcontext *context)
{
    if (!*context)
        *context = context_current();
    REQUIRE(object_is(*context, &context_kind), INVALID_CONTEXT);
    REQUIRE((*context)->active, CONTEXT_IS_DESTROYED);
    return CUDA_SUCCESS;
}

CUcontext context_primary(CUdevice device)
{
    if (!primaries[device]) {
        primaries[device] = object_new(&context_kind, NULL);
        primaries[device]->device = device;
        primaries[device]->primary = true;
    }
    return primaries[device];
}

CUresult context_report(CUcontext context)
{
    if (context->printed) {
        fwrite(context->printed, 1, context->printed_size, stdout);
        free(context->printed);
        context->printed = NULL;
        context->printed_size = 0;
    }
    return context->fault;
}

// With CULVERT_SIM_CONTEXT_COST a context takes memory as on an H100: 256 MiB, and its stacks.
static bool pay_for(CUcontext context, uint64_t stack_size)
{
    uint64_t stacks =
        mul_sat(min_u64(stack_size, GIB), (uint64_t)MULTIPROCESSORS * MAX_RESIDENT_THREADS);
    uint64_t cost = getenv("CULVERT_SIM_CONTEXT_COST") ? 256 * MIB + stacks : 0;
    int physical = device_physical(context->device);
    if (cost < context->cost)
        ledger_refund(physical, context->cost - cost);
    else if (cost && !ledger_charge(physical, cost - context->cost))
        return false;
    context->cost = cost;
    return true;
}

static CUresult pay_for_start(CUcontext context)
{
    static bool has_failed;
    REQUIRE(!has_failed || !getenv("CULVERT_SIM_ONE_CONTEXT_TRY"), LAUNCH_FAILED);
    has_failed = !pay_for(context, KIB);
    return has_failed ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

static void activate(CUcontext context, unsigned api_version)
{
    static const size_t default_limits[CU_LIMIT_MAX] = {
        [CU_LIMIT_STACK_SIZE] = KIB,
        [CU_LIMIT_PRINTF_FIFO_SIZE] = MIB,
        [CU_LIMIT_MALLOC_HEAP_SIZE] = 8 * MIB,
    };
    memcpy(context->limits, default_limits, sizeof default_limits);
    context->api_version = api_version;
    context->id = next_id();
    context->fault = CUDA_SUCCESS;
    context->peers = 0;
    context->active = true;
}

static void deactivate(CUcontext context)
{
    pthread_mutex_unlock(&sim_lock);
    context_storage_release(context);
    pthread_mutex_lock(&sim_lock);
    context->ending = true;
    queue_await_context(context);
    context_report(context);
    object_drop_children(context);
    ledger_refund(device_physical(context->device), context->cost);
    context->cost = 0;
    context->legacy_stream = NULL;
    context->active = context->ending = false;
}

static bool flags_are_valid(unsigned flags)
{
    return !(flags & ~CU_CTX_FLAGS_MASK) && __builtin_popcount(flags & CU_CTX_SCHED_MASK) <= 1;
}

static CUresult push(CUcontext context)
{
    REQUIRE(object_is(context, &context_kind), INVALID_CONTEXT);
    REQUIRE(context->active || context->primary, CONTEXT_IS_DESTROYED);
    REQUIRE(depth < STACK_LIMIT, OUT_OF_MEMORY);
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

static CUresult create(CUcontext *created, unsigned flags, CUdevice device, unsigned api_version)
{
    TRY(device_check(device));
    REQUIRE(created && flags_are_valid(flags), INVALID_VALUE);
    CUcontext context = object_new(&context_kind, NULL);
    context->device = device;
    context->flags = flags;
    TRY(pay_for_start(context));
    activate(context, api_version);
    *created = context;
    return push(context);
}

CUresult cuCtxCreate(CUcontext *context, unsigned flags, CUdevice device)
{
    ENTER(NEED_INIT);
    return create(context, flags, device, FIRST_API_VERSION);
}

CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device)
{
    ENTER(NEED_INIT);
    return create(context, flags, device, MODERN_API_VERSION);
}

CUresult cuCtxCreate_v3(CUcontext *context, CUexecAffinityParam *affinities, int count,
                        unsigned flags, CUdevice device)
{
    ENTER(NEED_INIT);
    REQUIRE(!affinities || count == 0, UNSUPPORTED_EXEC_AFFINITY);
    return create(context, flags, device, MODERN_API_VERSION);
}

CUresult cuCtxCreate_v4(CUcontext *context, CUctxCreateParams *parameters, unsigned flags,
                        CUdevice device)
{
    ENTER(NEED_INIT);
    REQUIRE(!parameters || !parameters->numExecAffinityParams, UNSUPPORTED_EXEC_AFFINITY);
    REQUIRE(!parameters || !parameters->cigParams, NOT_SUPPORTED);
    return create(context, flags, device, MODERN_API_VERSION);
}

CUresult cuCtxDestroy_v2(CUcontext context)
{
    ENTER(NEED_INIT);
    REQUIRE(context, INVALID_VALUE);
    TRY(context_resolve(&context));
    REQUIRE(!context->primary, INVALID_CONTEXT);
    deactivate(context);
    depth -= context == call.context;
    return CUDA_SUCCESS;
}

CUresult cuCtxDestroy(CUcontext context)
{
    return cuCtxDestroy_v2(context);
}

CUresult cuCtxAttach(CUcontext *context, unsigned flags)
{
    ENTER(NEED_CONTEXT);
    REQUIRE(context && flags == 0, INVALID_VALUE);
    call.context->attached++;
    return ANSWER(context, call.context);
}

CUresult cuCtxDetach(CUcontext context)
{
    ENTER(NEED_CONTEXT);
    REQUIRE(context == call.context && (context->attached || !context->primary), INVALID_CONTEXT);
    if (context->attached) {
        context->attached--;
    } else {
        deactivate(context);
        depth--;
    }
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context)
{
    ENTER(NEED_INIT);
    REQUIRE(context, INVALID_VALUE);
    return push(context);
}

CUresult cuCtxPopCurrent_v2(CUcontext *context)
{
    ENTER(NEED_INIT);
    REQUIRE(depth, INVALID_CONTEXT);
    depth--;
    return context ? ANSWER(context, call.context) : CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context)
{
    ENTER(NEED_INIT);
    unsigned before = depth;
    depth -= depth > 0;
    CUresult result = context ? push(context) : CUDA_SUCCESS;
    if (result)
        depth = before;
    return result;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    ENTER(NEED_INIT);
    return ANSWER(context, call.context);
}

CUresult cuCtxGetDevice_v2(CUdevice *device, CUcontext context)
{
    ENTER(NEED_INIT);
    context = context ? context : call.context;
    REQUIRE(object_is(context, &context_kind), INVALID_CONTEXT);
    REQUIRE(context->active || context->primary, CONTEXT_IS_DESTROYED);
    return ANSWER(device, context->device);
}

CUresult cuCtxGetDevice(CUdevice *device)
{
    return cuCtxGetDevice_v2(device, NULL);
}

CUresult cuCtxGetFlags(unsigned *flags)
{
    ENTER(NEED_CONTEXT);
    return ANSWER(flags, call.context->flags);
}

CUresult cuCtxSetFlags(unsigned flags)
{
    ENTER(NEED_CONTEXT);
    REQUIRE(flags_are_valid(flags), INVALID_VALUE);
    call.context->flags = flags;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id)
{
    ENTER(NEED_INIT);
    TRY(context_resolve(&context));
    return ANSWER(id, context->id);
}

CUresult cuCtxGetApiVersion(CUcontext context, unsigned *version)
{
    ENTER(NEED_INIT);
    TRY(context_resolve(&context));
    return ANSWER(version, context->api_version);
}

CUresult cuCtxSynchronize_v2(CUcontext context)
{
    ENTER(NEED_INIT);
    TRY(context_resolve(&context));
    TRY(capture_forbid_in_context(context));
    queue_await_context(context);
    return context_report(context);
}

CUresult cuCtxSynchronize(void)
{
    return cuCtxSynchronize_v2(NULL);
}

CUresult cuCtxGetLimit(size_t *value, CUlimit limit)
{
    ENTER(NEED_GOOD_CONTEXT);
    REQUIRE((unsigned)limit < CU_LIMIT_MAX, INVALID_VALUE);
    return ANSWER(value, call.context->limits[limit]);
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value)
{
    ENTER(NEED_GOOD_CONTEXT);
    REQUIRE((unsigned)limit < CU_LIMIT_MAX, INVALID_VALUE);
    REQUIRE(limit != CU_LIMIT_STACK_SIZE || pay_for(call.context, value), OUT_OF_MEMORY);
    call.context->limits[limit] = value;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCacheConfig(CUfunc_cache *config)
{
    ENTER(NEED_GOOD_CONTEXT);
    return ANSWER(config, call.context->cache_config);
}

CUresult cuCtxSetCacheConfig(CUfunc_cache config)
{
    ENTER(NEED_GOOD_CONTEXT);
    REQUIRE((unsigned)config <= CU_FUNC_CACHE_PREFER_EQUAL, INVALID_VALUE);
    call.context->cache_config = config;
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags)
{
    ENTER(NEED_GOOD_CONTEXT);
    TRY(context_resolve(&peer));
    REQUIRE(flags == 0, INVALID_VALUE);
    REQUIRE(peer->device != call.context->device, PEER_ACCESS_UNSUPPORTED);
    REQUIRE(!(call.context->peers & 1U << peer->device), PEER_ACCESS_ALREADY_ENABLED);
    call.context->peers |= 1U << peer->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxDisablePeerAccess(CUcontext peer)
{
    ENTER(NEED_GOOD_CONTEXT);
    TRY(context_resolve(&peer));
    REQUIRE(call.context->peers & 1U << peer->device, PEER_ACCESS_NOT_ENABLED);
    call.context->peers &= ~(1U << peer->device);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    CUcontext primary = context_primary(device);
    TRY(ANSWER(context, primary));
    TRY(primary->active ? CUDA_SUCCESS : pay_for_start(primary));
    if (!primary->active)
        activate(primary, MODERN_API_VERSION);
    primary->retained++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    CUcontext primary = context_primary(device);
    REQUIRE(primary->retained, INVALID_CONTEXT);
    if (--primary->retained == 0)
        deactivate(primary);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device)
{
    return cuDevicePrimaryCtxRelease_v2(device);
}

// The count of retains outlives a reset.
CUresult cuDevicePrimaryCtxReset_v2(CUdevice device)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    deactivate(context_primary(device));
    context_primary(device)->flags = 0;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset(CUdevice device)
{
    return cuDevicePrimaryCtxReset_v2(device);
}

CUresult cuDevicePrimaryCtxSetFlags_v2(CUdevice device, unsigned flags)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    REQUIRE(flags_are_valid(flags), INVALID_VALUE);
    context_primary(device)->flags = flags;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    TRY(ANSWER(flags, context_primary(device)->flags));
    return ANSWER(active, context_primary(device)->active);
}
