// Contexts and their limits. A primary context's key is its device plus one, another's its handle.
#include <stdlib.h>

#include "worker/quota_parts.h"

#define DEVICE_LIMIT 64
// A guess, for where nothing measures: an H100 has 270,336 resident threads and takes 520 MiB.
#define CONTEXT_BYTES_PER_THREAD (2 * KIB)

struct context_cost {
    uint64_t base;
    uint64_t grown;        // by what cannot be predicted
    uint64_t heap_promise; // the driver takes the heap when a kernel first needs it
};

static struct handle_map costs;
static _Atomic uint64_t refused_cost; // so that a retry need not make a context to find out

static struct context_cost *lock_cost_of(context_key context)
{
    pthread_mutex_lock(&quota_lock);
    return context ? handle_map_get(&costs, context) : NULL;
}

static bool is_known(context_key context)
{
    bool known = lock_cost_of(context);
    pthread_mutex_unlock(&quota_lock);
    return known;
}

// A green context counts as its device's primary one.
context_key context_in_use(void)
{
    CUcontext context = NULL;
    CUdevice device;
    if (below->cuCtxGetCurrent(&context) || !context)
        return 0;
    if (is_known((uintptr_t)context))
        return (uintptr_t)context;
    return below->cuCtxGetDevice(&device) ? 0 : (context_key)device + 1;
}

static uint64_t threads_of(CUdevice device)
{
    int processors = 0;
    int threads = 0;
    below->cuDeviceGetAttribute(&processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
    below->cuDeviceGetAttribute(&threads, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR,
                                device);
    return times((unsigned)processors, (unsigned)threads);
}

uint64_t resident_threads(void)
{
    CUdevice device;
    return below->cuCtxGetDevice(&device) ? 0 : threads_of(device);
}

int64_t context_grow(int64_t growth)
{
    struct context_cost *cost = lock_cost_of(context_in_use());
    if (cost && growth < 0)
        growth = -(int64_t)smaller((uint64_t)-growth, cost->grown);
    if (cost)
        cost->grown += (uint64_t)growth;
    pthread_mutex_unlock(&quota_lock);
    return cost ? growth : 0;
}

static uint64_t swap_heap_promise(uint64_t bytes, uint64_t if_at_most)
{
    struct context_cost *cost = lock_cost_of(context_in_use());
    uint64_t before = cost ? cost->heap_promise : 0;
    if (cost && before <= if_at_most) {
        quota_promise((int64_t)(bytes - before));
        cost->heap_promise = bytes;
    }
    pthread_mutex_unlock(&quota_lock);
    return before;
}

void context_note_code(int64_t growth)
{
    if (growth > 0)
        swap_heap_promise(0, (uint64_t)growth + (uint64_t)growth / 4);
}

static void note_end(context_key context)
{
    memory_end_context(context);
    launches_forget();
    pthread_mutex_lock(&quota_lock);
    struct context_cost *cost = context ? handle_map_take(&costs, context) : NULL;
    pthread_mutex_unlock(&quota_lock);
    if (cost) {
        quota_promise(-(int64_t)cost->heap_promise);
        quota_adjust(-(int64_t)(cost->base + cost->grown));
    }
    free(cost);
    pools_refresh();
}

// Ends the change. False if the caller must end the context.
static bool admit(struct change *change, context_key context, CUdevice device)
{
    uint64_t guess = context ? larger(threads_of(device) * CONTEXT_BYTES_PER_THREAD, 1) : 0;
    struct context_cost *cost = calloc(1, sizeof *cost);
    if (cost)
        cost->base = guess;
    bool kept = !lock_cost_of(context) && context && cost && handle_map_put(&costs, context, cost);
    pthread_mutex_unlock(&quota_lock);
    if (!kept)
        free(cost);
    uint64_t before = quota_own_gpu() - change->promised;
    if (change_end(change, kept ? (int64_t)guess : 0))
        return true;
    refused_cost = less(quota_own_gpu(), before);
    return false;
}

static CUresult end(CUresult (*call)(CUcontext), CUcontext context, bool may_live_on)
{
    struct change change;
    unsigned version;
    change_begin(&change, 0);
    CUresult result = call(context);
    struct aside aside = aside_begin();
    if (!result && (!may_live_on || below->cuCtxGetApiVersion(context, &version)))
        note_end((uintptr_t)context);
    aside_end(aside);
    change_end(&change, 0);
    return result;
}

static CUresult destroy(CUcontext context)
{
    return end(below->cuCtxDestroy_v2, context, false);
}

static CUresult detach(CUcontext context)
{
    return end(below->cuCtxDetach, context, true);
}

static CUresult admit_created(struct change *change, CUresult result, CUcontext *made,
                              CUdevice device)
{
    if (admit(change, result || !made ? 0 : (uintptr_t)*made, device) || !made)
        return result;
    destroy(*made);
    *made = NULL;
    return quota_refuse(refused_cost);
}

static CUresult create_v1(CUcontext *made, unsigned flags, CUdevice device)
{
    struct change change;
    CUresult result = change_begin(&change, refused_cost);
    return result ? result
                  : admit_created(&change, below->cuCtxCreate(made, flags, device), made, device);
}

static CUresult create_v2(CUcontext *made, unsigned flags, CUdevice device)
{
    struct change change;
    CUresult result = change_begin(&change, refused_cost);
    return result
               ? result
               : admit_created(&change, below->cuCtxCreate_v2(made, flags, device), made, device);
}

static CUresult create_v3(CUcontext *made, CUexecAffinityParam *affinities, int count,
                          unsigned flags, CUdevice device)
{
    struct change change;
    CUresult result = change_begin(&change, refused_cost);
    return result ? result
                  : admit_created(&change,
                                  below->cuCtxCreate_v3(made, affinities, count, flags, device),
                                  made, device);
}

static CUresult create_v4(CUcontext *made, CUctxCreateParams *parameters, unsigned flags,
                          CUdevice device)
{
    struct change change;
    CUresult result = change_begin(&change, refused_cost);
    return result ? result
                  : admit_created(&change, below->cuCtxCreate_v4(made, parameters, flags, device),
                                  made, device);
}

static context_key primary_of(CUdevice device)
{
    return (unsigned)device < DEVICE_LIMIT ? (context_key)device + 1 : 0;
}

static void note_if_ended(CUdevice device)
{
    unsigned flags;
    int active = 1;
    if (is_known(primary_of(device)) &&
        !below->cuDevicePrimaryCtxGetState(device, &flags, &active) && !active)
        note_end(primary_of(device));
}

static CUresult end_primary(CUresult (*call)(CUdevice), CUdevice device)
{
    struct change change;
    change_begin(&change, 0);
    CUresult result = call(device);
    note_if_ended(device);
    change_end(&change, 0);
    return result;
}

static CUresult release_v1(CUdevice device)
{
    return end_primary(below->cuDevicePrimaryCtxRelease, device);
}

static CUresult release(CUdevice device)
{
    return end_primary(below->cuDevicePrimaryCtxRelease_v2, device);
}

static CUresult reset_v1(CUdevice device)
{
    return end_primary(below->cuDevicePrimaryCtxReset, device);
}

static CUresult reset(CUdevice device)
{
    return end_primary(below->cuDevicePrimaryCtxReset_v2, device);
}

static CUresult retain(CUcontext *context, CUdevice device)
{
    if (is_known(primary_of(device)))
        return below->cuDevicePrimaryCtxRetain(context, device);
    struct change change;
    CUresult result = change_begin(&change, refused_cost);
    if (result)
        return result;
    result = below->cuDevicePrimaryCtxRetain(context, device);
    if (admit(&change, result ? 0 : primary_of(device), device))
        return result;
    release(device);
    return quota_refuse(refused_cost);
}

static CUresult destroy_green(CUgreenCtx green)
{
    CUresult result = below->cuGreenCtxDestroy(green);
    for (CUdevice device = 0; !result && device < DEVICE_LIMIT; device++)
        note_if_ended(device);
    if (!result)
        quota_measure();
    return result;
}

// It retains the primary context.
static CUresult create_green(CUgreenCtx *made, CUdevResourceDesc resources, CUdevice device,
                             unsigned flags)
{
    struct change change;
    change_begin(&change, 0);
    CUresult result = below->cuGreenCtxCreate(made, resources, device, flags);
    bool fits = admit(&change, result ? 0 : primary_of(device), device);
    if (result || !made)
        return result;
    quota_measure();
    if (fits && quota_fits(0, 0))
        return result;
    destroy_green(*made);
    return quota_refuse(0);
}

static CUresult change_limit(CUlimit limit, size_t value, uint64_t least, int64_t *growth,
                             bool *fits)
{
    struct change change;
    CUresult result = change_begin_unknown(&change, least);
    if (result)
        return result;
    result = below->cuCtxSetLimit(limit, value);
    *fits = change_end_unknown(&change, 0, growth);
    launches_forget();
    return result;
}

static CUresult set_limit(CUlimit limit, size_t value)
{
    size_t before;
    if (!quota_is_limited() || below->cuCtxGetLimit(&before, limit))
        return below->cuCtxSetLimit(limit, value);
    bool is_heap = limit == CU_LIMIT_MALLOC_HEAP_SIZE;
    uint64_t least = limit == CU_LIMIT_STACK_SIZE ? times(less(value, before), resident_threads())
                     : is_heap                    ? less(value, before)
                                                  : 0;
    int64_t growth;
    bool fits;
    CUresult result = change_limit(limit, value, least, &growth, &fits);
    if (result)
        return result;
    if (!fits) {
        change_limit(limit, before, 0, NULL, &fits);
        return quota_refuse((uint64_t)growth);
    }
    if (is_heap) {
        uint64_t wanted = less(swap_heap_promise(0, UINT64_MAX) + value, before);
        swap_heap_promise(less(wanted, growth > 0 ? (uint64_t)growth : 0), UINT64_MAX);
    }
    return result;
}

void quota_wrap_contexts(struct driver *table)
{
    table->cuCtxCreate = create_v1;
    table->cuCtxCreate_v2 = create_v2;
    table->cuCtxCreate_v3 = create_v3;
    table->cuCtxCreate_v4 = create_v4;
    table->cuCtxDestroy_v2 = destroy;
    table->cuCtxDetach = detach;
    table->cuDevicePrimaryCtxRetain = retain;
    table->cuDevicePrimaryCtxRelease = release_v1;
    table->cuDevicePrimaryCtxRelease_v2 = release;
    table->cuDevicePrimaryCtxReset = reset_v1;
    table->cuDevicePrimaryCtxReset_v2 = reset;
    table->cuGreenCtxCreate = create_green;
    table->cuGreenCtxDestroy = destroy_green;
    table->cuCtxSetLimit = set_limit;
}
