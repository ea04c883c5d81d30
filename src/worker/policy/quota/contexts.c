// Contexts and their limits. A green context counts as its device's primary one.
#include "worker/policy/quota/parts.h"

// A guess, for where nothing measures: an H100 has 270,336 resident threads and takes 520 MiB.
#define CONTEXT_BYTES_PER_THREAD (2 * KIB)

_Atomic uint64_t limit_changes;

static _Atomic uint64_t refused_cost; // so that a retry need not make a context to find out

static uint64_t threads_of(CUdevice device)
{
    int processors = 0;
    int threads = 0;
    native_driver->cuDeviceGetAttribute(&processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                                        device);
    native_driver->cuDeviceGetAttribute(&threads,
                                        CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, device);
    return mul_sat((unsigned)processors, (unsigned)threads);
}

uint64_t resident_threads(void)
{
    CUdevice device;
    return native_driver->cuCtxGetDevice(&device) ? 0 : threads_of(device);
}

// The driver takes the heap when a kernel first needs it. Returns the promise that there was.
static uint64_t swap_heap_promise(uint64_t bytes, uint64_t if_at_most)
{
    struct object *context = object_lock(objects_current_context());
    uint64_t before = context ? context->promised : 0;
    if (context && before <= if_at_most) {
        quota_promise((int64_t)(bytes - before));
        context->promised = bytes;
    }
    objects_unlock();
    return before;
}

void context_note_code(int64_t growth)
{
    if (growth > 0)
        swap_heap_promise(0, (uint64_t)growth + (uint64_t)growth / 4);
}

CUresult quota_begin_context(struct quota_call *call, CUdevice if_not_primary_of)
{
    bool exists = primary_context_if_active(if_not_primary_of);
    CUresult result = exists ? CUDA_SUCCESS : quota_check_host();
    return result ? result : change_begin(call, exists ? 0 : refused_cost);
}

// `made` is a created or green context, or no handle for a primary one that was retained.
CUresult quota_admit_context(struct quota_call *call, CUresult result, struct handle made,
                             CUdevice device)
{
    bool is_created = made.kind == HANDLE_CUcontext && made.value;
    uint64_t guess = result ? 0 : max_u64(threads_of(device) * CONTEXT_BYTES_PER_THREAD, 1);
    struct object *context = object_lock(
        is_created ? made : HANDLE(HANDLE_CUcontext, primary_context_if_active(device)));
    guess = context && !context->charge ? (context->charge = guess) : 0;
    objects_unlock();
    uint64_t before = quota_own_gpu() - call->promised;
    bool fits = change_end(call, (int64_t)guess) || !guess;
    if (!fits)
        refused_cost = sub_sat(quota_own_gpu(), before);
    if (made.kind == HANDLE_CUgreenCtx && !result) {
        quota_measure();
        fits &= quota_fits(0, 0);
    }
    if (!fits && !made.value)
        tracked_driver->cuDevicePrimaryCtxRelease_v2(device);
    return fits ? result
                : quota_take_back(made.value ? made : HANDLE(HANDLE_KINDS, 0), refused_cost);
}

CUresult quota_end_context(struct quota_call *call, CUresult result)
{
    change_end(call, 0);
    quota_measure();
    return quota_read_pools(result, false);
}

CUresult quota_begin_limit(struct quota_call *call, CUlimit limit, size_t value)
{
    size_t before;
    call->is_open = false;
    if (!quota_is_limited() || native_driver->cuCtxGetLimit(&before, limit))
        return CUDA_SUCCESS;
    uint64_t each =
        limit == CU_LIMIT_STACK_SIZE ? resident_threads() : limit == CU_LIMIT_MALLOC_HEAP_SIZE;
    CUresult result = change_begin_unknown(call, mul_sat(sub_sat(value, before), each));
    call->before = before;
    return result;
}

CUresult quota_end_limit(struct quota_call *call, CUresult result, CUlimit limit, size_t value)
{
    int64_t growth;
    limit_changes++;
    if (!call->is_open)
        return result;
    size_t before = call->before;
    if (!change_end_unknown(call, 0, &growth) && !result) {
        change_begin_unknown(call, 0);
        native_driver->cuCtxSetLimit(limit, before);
        change_end_unknown(call, 0, NULL);
        return quota_refuse((uint64_t)growth);
    }
    if (!result && limit == CU_LIMIT_MALLOC_HEAP_SIZE) {
        uint64_t wanted = sub_sat(swap_heap_promise(0, UINT64_MAX) + value, before);
        swap_heap_promise(sub_sat(wanted, growth > 0 ? (uint64_t)growth : 0), UINT64_MAX);
    }
    return result;
}
