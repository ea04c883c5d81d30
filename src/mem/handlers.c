// What each hooked call does to memory. Calls whose leading arguments mean the same share a
// handler, which passes the other registers on unread. The runtime's calls also return 0 for
// success.
#include <pthread.h>

#include "mem/ledger.h"
#include "mem/sites.h"

#define DEVICE_LIMIT 256

typedef uintptr_t word;

// One call can pass several sites: the runtime's and the driver's, or a variant and its plain
// form. These let it be reported once.
static _Thread_local uint64_t latest_allocation;
static _Thread_local uint64_t address_being_freed;
static _Thread_local bool in_context_call;

// Retains of primary contexts that were seen and not yet released. There may be earlier ones.
static pthread_mutex_t retains_lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned retains[DEVICE_LIMIT];

static CUresult proceed(const struct site *site, word a, word b, word c, word d, word e)
{
    return ((CUresult(*)(word, word, word, word, word))site->original)(a, b, c, d, e);
}

static CUresult proceed_to_allocate(const struct site *site, word a, word b, word c, word d, word e)
{
    latest_allocation = 0;
    return proceed(site, a, b, c, d, e);
}

static CUcontext owner_at(const struct site *site)
{
    CUcontext context = NULL;
    if (site->traits & OWNED_BY_CONTEXT)
        driver.current_context(&context);
    return context;
}

static void report_allocation(const struct site *site, uint64_t start, uint64_t size)
{
    if (start && size && start != latest_allocation)
        ledger_allocated((struct span){start, size}, owner_at(site));
    latest_allocation = start;
}

static CUresult on_allocate(const uint64_t *start, size_t size, word c, word d, word e,
                            const struct site *site)
{
    CUresult result = proceed_to_allocate(site, (word)start, size, c, d, e);
    if (!result)
        report_allocation(site, *start, size);
    return result;
}

static CUresult on_allocate_rows(const uint64_t *start, const size_t *pitch, size_t width,
                                 size_t height, word e, const struct site *site)
{
    CUresult result = proceed_to_allocate(site, (word)start, (word)pitch, width, height, e);
    if (!result)
        report_allocation(site, *start, *pitch * height);
    return result;
}

static CUresult on_map(uint64_t start, size_t size, word c, word d, word e, const struct site *site)
{
    CUresult result = proceed_to_allocate(site, start, size, c, d, e);
    if (!result)
        report_allocation(site, start, size);
    return result;
}

static void report_import(const struct site *site, uint64_t start)
{
    if (start && start != latest_allocation)
        ledger_imported(start, owner_at(site));
    latest_allocation = start;
}

static CUresult on_import(const uint64_t *start, word b, word c, word d, word e,
                          const struct site *site)
{
    CUresult result = proceed_to_allocate(site, (word)start, b, c, d, e);
    if (!result)
        report_import(site, *start);
    return result;
}

// The handle travels on the stack, so its place among the parameters does not matter.
static CUresult on_open(CUdeviceptr *start, unsigned flags, word c, word d, word e,
                        const struct site *site, CUipcMemHandle handle)
{
    latest_allocation = 0;
    CUresult result = ((__typeof__(cuIpcOpenMemHandle_v2) *)site->original)(start, handle, flags);
    if (!result)
        report_import(site, *start);
    return result;
}

struct volume {
    size_t width, height, depth;
};

// Likewise. The result starts with the address.
static CUresult on_allocate_volume(const uint64_t *start, word b, word c, word d, word e,
                                   const struct site *site, struct volume volume)
{
    latest_allocation = 0;
    CUresult result = ((CUresult(*)(const uint64_t *, struct volume))site->original)(start, volume);
    if (!result)
        report_import(site, *start);
    return result;
}

static CUresult on_reveal(const uint64_t *start, word b, word c, word d, word e,
                          const struct site *site)
{
    CUresult result = proceed(site, (word)start, b, c, d, e);
    if (!result && start)
        ledger_revealed(*start);
    return result;
}

static CUresult proceed_to_free(const struct site *site, uint64_t start, word b)
{
    uint64_t outer = address_being_freed;
    address_being_freed = start;
    CUresult result = proceed(site, start, b, 0, 0, 0);
    address_being_freed = outer;
    return result;
}

static CUresult release_span(const struct site *site, struct span span, uint64_t start, word b)
{
    struct release release;
    ledger_begin_release(&release, span);
    CUresult result = proceed_to_free(site, start, b);
    enum release_outcome success = site->traits & IN_STREAM ? RELEASED_IN_STREAM : RELEASED;
    ledger_end_release(&release, result ? NOT_RELEASED : success);
    return result;
}

static CUresult on_free(uint64_t start, word b, word c, word d, word e, const struct site *site)
{
    if (!start || start == address_being_freed)
        return proceed_to_free(site, start, b);
    return release_span(site, ledger_extent(start), start, b);
}

static CUresult on_close(uint64_t start, word b, word c, word d, word e, const struct site *site)
{
    if (start != address_being_freed && ledger_stays_open(start))
        return proceed_to_free(site, start, b);
    return on_free(start, b, c, d, e, site);
}

static CUresult on_unmap(uint64_t start, size_t size, word c, word d, word e,
                         const struct site *site)
{
    if (start == address_being_freed || start + size <= start)
        return proceed_to_free(site, start, size);
    return release_span(site, (struct span){start, size}, start, size);
}

static CUresult on_unload(word a, word b, word c, word d, word e, const struct site *site)
{
    struct release release;
    ledger_begin_context_release(&release, NULL);
    CUresult result = proceed(site, a, b, c, d, e);
    ledger_recheck(false);
    ledger_end_release(&release, RELEASED);
    return result;
}

static CUresult proceed_alone(const struct site *site, word a, word b)
{
    bool outer = in_context_call;
    in_context_call = true;
    CUresult result = proceed(site, a, b, 0, 0, 0);
    in_context_call = outer;
    return result;
}

static CUresult finish_context(struct release *release, CUresult result, bool survives)
{
    ledger_recheck(true);
    ledger_end_release(release, result || survives ? NOT_RELEASED : RELEASED);
    return result;
}

static CUresult on_destroy(CUcontext context, word b, word c, word d, word e,
                           const struct site *site)
{
    if (in_context_call)
        return proceed(site, (word)context, b, c, d, e);
    struct release release;
    ledger_begin_context_release(&release, context);
    return finish_context(&release, proceed_alone(site, (word)context, 0), false);
}

static bool primary_is_active(CUdevice device)
{
    unsigned flags;
    int active;
    return !driver.primary_state(device, &flags, &active) && active;
}

// Only a retain tells the context's handle. Listeners run with the hooks in force.
static CUresult end_primary(const struct site *site, CUdevice device)
{
    struct release release;
    CUcontext context = NULL;
    in_context_call = true;
    bool retained = primary_is_active(device) && !driver.primary_retain(&context, device);
    in_context_call = false;
    ledger_begin_context_release(&release, retained ? context : NULL);
    in_context_call = true;
    if (retained)
        driver.primary_release(device);
    in_context_call = false;
    CUresult result = proceed_alone(site, (word)device, 0);
    return finish_context(&release, result, primary_is_active(device));
}

// Adds 1 or -1, or clears with 0. Returns the count from before.
static unsigned count_retains(CUdevice device, int change)
{
    if (device < 0 || device >= DEVICE_LIMIT)
        return 0;
    pthread_mutex_lock(&retains_lock);
    unsigned before = retains[device];
    retains[device] = change && (before || change > 0) ? before + change : 0;
    pthread_mutex_unlock(&retains_lock);
    return before;
}

static CUresult on_retain(CUcontext *context, CUdevice device, word c, word d, word e,
                          const struct site *site)
{
    CUresult result = proceed_alone(site, (word)context, (word)device);
    if (!result && !in_context_call)
        count_retains(device, 1);
    return result;
}

static CUresult on_release_primary(CUdevice device, word b, word c, word d, word e,
                                   const struct site *site)
{
    bool is_harmless = in_context_call || count_retains(device, -1) > 1;
    return is_harmless ? proceed_alone(site, (word)device, 0) : end_primary(site, device);
}

// The first version of the call drops the retains too, so none is counted on afterwards.
static CUresult on_reset_primary(CUdevice device, word b, word c, word d, word e,
                                 const struct site *site)
{
    if (in_context_call)
        return proceed_alone(site, (word)device, 0);
    count_retains(device, 0);
    return end_primary(site, device);
}

static CUresult on_reset_current(word a, word b, word c, word d, word e, const struct site *site)
{
    CUdevice device;
    return on_reset_primary(driver.current_device(&device) ? 0 : device, b, c, d, e, site);
}

static CUresult on_find_function(const char *name, void **function, word c, word d, word e,
                                 const struct site *site)
{
    CUresult result = proceed(site, (word)name, (word)function, c, d, e);
    const struct site *found = !result && function ? site_at(*function) : NULL;
    if (found)
        *function = site_thunk(found);
    return result;
}

const struct call driver_calls[] = {
    {"cuMemAlloc", on_allocate, OWNED_BY_CONTEXT | FROM_V2},
    {"cuMemAllocPitch", on_allocate_rows, OWNED_BY_CONTEXT | FROM_V2},
    {"cuMemAllocManaged", on_allocate, OWNED_BY_CONTEXT},
    {"cuMemFree", on_free, FROM_V2},
    {"cuMemAllocHost", on_allocate, OWNED_BY_CONTEXT | FROM_V2},
    {"cuMemHostAlloc", on_allocate, OWNED_BY_CONTEXT},
    {"cuMemFreeHost", on_free, 0},
    {"cuMemHostRegister", on_map, OWNED_BY_CONTEXT},
    {"cuMemHostUnregister", on_free, 0},
    {"cuMemAllocAsync", on_allocate, 0},
    {"cuMemAllocFromPoolAsync", on_allocate, 0},
    {"cuMemPoolImportPointer", on_import, 0},
    {"cuMemFreeAsync", on_free, IN_STREAM},
    {"cuMemMap", on_map, 0},
    {"cuMemUnmap", on_unmap, 0},
    {"cuIpcOpenMemHandle", on_open, OWNED_BY_CONTEXT},
    {"cuIpcCloseMemHandle", on_close, 0},

    {"cuCtxDestroy", on_destroy, 0},
    {"cuCtxDetach", on_destroy, 0},
    {"cuDevicePrimaryCtxRetain", on_retain, 0},
    {"cuDevicePrimaryCtxRelease", on_release_primary, 0},
    {"cuDevicePrimaryCtxReset", on_reset_primary, 0},

    // Memory that belongs to something else.
    {"cuModuleGetGlobal", on_reveal, FROM_V2},
    {"cuLibraryGetGlobal", on_reveal, 0},
    {"cuLibraryGetManaged", on_reveal, 0},
    {"cuExternalMemoryGetMappedBuffer", on_reveal, 0},
    {"cuGraphicsResourceGetMappedPointer", on_reveal, FROM_V2},
    {"cuModuleUnload", on_unload, 0},
    {"cuLibraryUnload", on_unload, 0},
    {"cuDestroyExternalMemory", on_unload, 0},
    {"cuGraphicsUnmapResources", on_unload, 0},
    {"cuGraphDestroy", on_unload, 0},
    {"cuGraphExecDestroy", on_unload, 0},
    {"cuDeviceGraphMemTrim", on_unload, 0},
    {"cuMemPoolDestroy", on_unload, 0},

    {"cuGetProcAddress", on_find_function, FINDS_FUNCTIONS},
    {0},
};

const struct call runtime_calls[] = {
    {"cudaMalloc", on_allocate, OWNED_BY_CONTEXT},
    {"cudaMallocPitch", on_allocate_rows, OWNED_BY_CONTEXT},
    {"cudaMalloc3D", on_allocate_volume, OWNED_BY_CONTEXT},
    {"cudaMallocManaged", on_allocate, OWNED_BY_CONTEXT},
    {"cudaFree", on_free, 0},
    {"cudaMallocHost", on_allocate, OWNED_BY_CONTEXT},
    {"cudaHostAlloc", on_allocate, OWNED_BY_CONTEXT},
    {"cudaFreeHost", on_free, 0},
    {"cudaHostRegister", on_map, OWNED_BY_CONTEXT},
    {"cudaHostUnregister", on_free, 0},
    {"cudaMallocAsync", on_allocate, 0},
    {"cudaMallocFromPoolAsync", on_allocate, 0},
    {"cudaMemPoolImportPointer", on_import, 0},
    {"cudaFreeAsync", on_free, IN_STREAM},
    {"cudaIpcOpenMemHandle", on_open, OWNED_BY_CONTEXT},
    {"cudaIpcCloseMemHandle", on_close, 0},
    {"cudaDeviceReset", on_reset_current, 0},

    {"cudaGetSymbolAddress", on_reveal, 0},
    {"cudaLibraryGetGlobal", on_reveal, 0},
    {"cudaLibraryGetManaged", on_reveal, 0},
    {"cudaExternalMemoryGetMappedBuffer", on_reveal, 0},
    {"cudaGraphicsResourceGetMappedPointer", on_reveal, 0},
    {"__cudaUnregisterFatBinary", on_unload, 0},
    {"cudaLibraryUnload", on_unload, 0},
    {"cudaDestroyExternalMemory", on_unload, 0},
    {"cudaGraphicsUnmapResources", on_unload, 0},
    {"cudaGraphDestroy", on_unload, 0},
    {"cudaGraphExecDestroy", on_unload, 0},
    {"cudaDeviceGraphMemTrim", on_unload, 0},
    {"cudaMemPoolDestroy", on_unload, 0},

    {"cudaGetDriverEntryPoint", on_find_function, FINDS_FUNCTIONS},
    {"cudaGetDriverEntryPointByVersion", on_find_function, FINDS_FUNCTIONS},
    {0},
};
