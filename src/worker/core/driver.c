#include "worker/core/driver.h"

#include <dlfcn.h>

#include "tables/export_tables.h"

_Static_assert(sizeof(struct driver) == DRIVER_FUNCTIONS * sizeof(void *), "it is filled by index");

struct driver driver_tables[LAYER_COUNT][2];
_Thread_local const struct driver *driver = &driver_tables[LAYER_POLICIES][false];
_Thread_local bool driver_is_per_thread;
_Thread_local bool driver_is_quiet;
_Thread_local struct serving serving;
_Atomic uint64_t context_endings;
struct wait_policy channel_wait = {.gives_way = true};

static CUresult missing(void)
{
    serving.driver_lacks_function = true;
    return CUDA_ERROR_NOT_SUPPORTED;
}

// A worker on top of the client library would connect to a server, which would start another.
static bool is_culvert(void)
{
    const void *table;
    return native_driver->cuGetExportTable(&table, (const CUuuid *)CULVERT_TABLE_ID) ==
           CUDA_SUCCESS;
}

const char *driver_load(const char *path)
{
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return dlerror();
    for (size_t i = 0; i < DRIVER_FUNCTIONS; i++) {
        for (size_t v = 0; v < 2; v++) {
            void *function = dlsym(library, driver_symbols[i][driver_symbols[i][1] ? v : 0]);
            function = function ? function : (void *)missing;
            memcpy((void **)&driver_tables[LAYER_NATIVE][v] + i, &function, sizeof function);
        }
    }
    return is_culvert() ? "the loader found culvert's own libcuda.so.1" : NULL;
}

void driver_select(bool per_thread_stream)
{
    driver = &driver_tables[LAYER_POLICIES][per_thread_stream];
    driver_is_per_thread = per_thread_stream;
}

CUresult context_enter(CUcontext context)
{
    static _Thread_local uint64_t endings_seen;
    static _Thread_local CUcontext entered;
    uint64_t now = atomic_load_explicit(&context_endings, memory_order_relaxed);
    if (context == entered && (now == endings_seen || !context))
        return CUDA_SUCCESS;
    CUresult result = driver->cuCtxSetCurrent(context);
    if (!result) {
        entered = context;
        endings_seen = now;
    }
    return result;
}

struct quiet quiet_begin(void)
{
    struct quiet quiet = {CU_STREAM_CAPTURE_MODE_RELAXED, driver_is_quiet};
    driver_is_quiet = true;
    native_driver->cuThreadExchangeStreamCaptureMode(&quiet.mode);
    return quiet;
}

void quiet_end(struct quiet quiet)
{
    native_driver->cuThreadExchangeStreamCaptureMode(&quiet.mode);
    driver_is_quiet = quiet.was_quiet;
}

static CUresult parameter_of(CUfunction function, bool is_kernel, size_t index,
                             struct parameter_place *place)
{
    size_t offset = 0;
    size_t size = 0;
    CUresult result = is_kernel
                          ? driver->cuKernelGetParamInfo((CUkernel)function, index, &offset, &size)
                          : driver->cuFuncGetParamInfo(function, index, &offset, &size);
    *place = (struct parameter_place){(uint32_t)offset, (uint32_t)size};
    return result;
}

CUresult describe_function(CUfunction function, bool is_kernel, struct function_facts *facts,
                           struct parameter_place *places, size_t capacity)
{
    const char *name = NULL;
    bool was_quiet = driver_is_quiet;
    driver_is_quiet = true;
    CUresult named = is_kernel ? driver->cuKernelGetName(&name, (CUkernel)function)
                               : driver->cuFuncGetName(&name, function);
    *facts = (struct function_facts){.name_hash = name ? hash_bytes(0, name, strlen(name)) : 0};
    CUresult result = named;
    struct parameter_place place;
    while (!named &&
           !(result = parameter_of(function, is_kernel, facts->parameter_count, &place))) {
        if (facts->parameter_count < capacity)
            places[facts->parameter_count] = place;
        facts->parameter_count++;
    }
    driver_is_quiet = was_quiet;
    return !named && result == CUDA_ERROR_INVALID_VALUE ? CUDA_SUCCESS
                                                        : result; // that marks the end
}
