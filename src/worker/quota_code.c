// Modules, what the driver loads on first use, and the local memory that a launch needs.
#include "worker/quota_parts.h"

// Code that was loaded on first use cannot be given back, so a little may pass the quota.
#define LAZY_OVERDRAFT (32 * MIB)

static struct handle_map launched; // functions that need no more memory in their context

static bool drop_any(void *value, void *argument)
{
    (void)value;
    (void)argument;
    return true;
}

void launches_forget(void)
{
    pthread_mutex_lock(&quota_lock);
    handle_map_sweep(&launched, drop_any, NULL);
    pthread_mutex_unlock(&quota_lock);
}

static struct change code_begin(void)
{
    struct change change;
    change_begin_unknown(&change, 0);
    return change;
}

static bool code_end(struct change *change, uint64_t overdraft)
{
    int64_t growth;
    bool fits = change_end_unknown(change, overdraft, &growth);
    context_note_code(growth);
    return fits || quota_fits(0, overdraft);
}

static CUresult unload_module(CUmodule module)
{
    struct change change = code_begin();
    CUresult result = below->cuModuleUnload(module);
    code_end(&change, 0);
    launches_forget();
    return result;
}

static CUresult unload_library(CUlibrary library)
{
    struct change change = code_begin();
    CUresult result = below->cuLibraryUnload(library);
    code_end(&change, 0);
    launches_forget();
    return result;
}

static CUresult load_module(CUmodule *module, const void *image, unsigned count,
                            CUjit_option *options, void **values)
{
    struct change change = code_begin();
    CUresult result = below->cuModuleLoadDataEx(module, image, count, options, values);
    if (code_end(&change, 0) || result || !module)
        return result;
    unload_module(*module);
    return quota_refuse(0);
}

static bool loads_lazily(void)
{
    CUmoduleLoadingMode mode;
    return !below->cuModuleGetLoadingMode(&mode) && mode == CU_MODULE_LAZY_LOADING;
}

static CUresult load_library(CUlibrary *library, const void *image, CUjit_option *jit_options,
                             void **jit_values, unsigned jit_count, CUlibraryOption *options,
                             void **values, unsigned count)
{
    if (!quota_is_limited() || loads_lazily())
        return below->cuLibraryLoadData(library, image, jit_options, jit_values, jit_count, options,
                                        values, count);
    struct change change = code_begin();
    CUresult result = below->cuLibraryLoadData(library, image, jit_options, jit_values, jit_count,
                                               options, values, count);
    if (code_end(&change, 0) || result || !library)
        return result;
    unload_library(*library);
    return quota_refuse(0);
}

static CUresult lazy_end(struct change *change, CUresult result)
{
    return code_end(change, LAZY_OVERDRAFT) || result ? result : quota_refuse(0);
}

static CUresult get_function(CUfunction *function, CUmodule module, const char *name)
{
    struct change change = code_begin();
    return lazy_end(&change, below->cuModuleGetFunction(function, module, name));
}

static CUresult get_variable(CUdeviceptr *start, size_t *size, CUmodule module, const char *name)
{
    struct change change = code_begin();
    return lazy_end(&change, below->cuModuleGetGlobal_v2(start, size, module, name));
}

static CUresult get_library_variable(CUdeviceptr *start, size_t *size, CUlibrary library,
                                     const char *name)
{
    struct change change = code_begin();
    return lazy_end(&change, below->cuLibraryGetGlobal(start, size, library, name));
}

static CUresult get_library_module(CUmodule *module, CUlibrary library)
{
    struct change change = code_begin();
    return lazy_end(&change, below->cuLibraryGetModule(module, library));
}

static CUresult get_kernel_function(CUfunction *function, CUkernel kernel)
{
    struct change change = code_begin();
    return lazy_end(&change, below->cuKernelGetFunction(function, kernel));
}

static CUresult load_function(CUfunction function)
{
    struct change change = code_begin();
    return lazy_end(&change, below->cuFuncLoad(function));
}

// Loads the function, which may be a kernel. Local memory is set aside for every resident thread.
static uint64_t local_memory_wanted(CUfunction function)
{
    int bytes = 0;
    size_t stack_size = SIZE_MAX;
    struct aside aside = aside_begin();
    if (below->cuFuncGetAttribute(&bytes, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function) &&
        !below->cuKernelGetFunction(&function, (CUkernel)function))
        below->cuFuncGetAttribute(&bytes, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function);
    below->cuCtxGetLimit(&stack_size, CU_LIMIT_STACK_SIZE);
    uint64_t wanted = times(less((unsigned)bytes, stack_size), resident_threads());
    aside_end(aside);
    return wanted;
}

struct launch {
    bool is_first;
    uint64_t key;
    struct change change;
};

static CUresult launch_begin(struct launch *launch, CUfunction function)
{
    launch->key = hash_word(hash_word(0, context_in_use()), (uintptr_t)function) | 1;
    pthread_mutex_lock(&quota_lock);
    launch->is_first = function && !handle_map_get(&launched, launch->key);
    pthread_mutex_unlock(&quota_lock);
    if (!launch->is_first)
        return CUDA_SUCCESS;
    struct change loading = code_begin();
    uint64_t wanted = local_memory_wanted(function);
    CUresult result = lazy_end(&loading, CUDA_SUCCESS);
    return result ? result : change_begin_unknown(&launch->change, wanted);
}

// A captured launch takes no local memory, so one that wanted some is checked again next time.
static CUresult launch_end(struct launch *launch, CUresult result)
{
    if (!launch->is_first)
        return result;
    if (!code_end(&launch->change, LAZY_OVERDRAFT))
        quota_refuse(0); // too late, but the user learns why the client may be ended
    pthread_mutex_lock(&quota_lock);
    if (!result && !launch->change.promised)
        handle_map_put(&launched, launch->key, &launched);
    pthread_mutex_unlock(&quota_lock);
    return result;
}

// The client waits for the first launch of each function, so a deferred one takes nothing.
static bool needs_no_check(void)
{
    return quota_call_is_deferred || !quota_is_limited();
}

static CUresult launch_kernel(CUfunction function, unsigned grid_x, unsigned grid_y,
                              unsigned grid_z, unsigned x, unsigned y, unsigned z,
                              unsigned shared_bytes, CUstream stream, void **listed, void **extra)
{
    if (needs_no_check())
        return below->cuLaunchKernel(function, grid_x, grid_y, grid_z, x, y, z, shared_bytes,
                                     stream, listed, extra);
    struct launch launch;
    CUresult result = launch_begin(&launch, function);
    return result
               ? result
               : launch_end(&launch, below->cuLaunchKernel(function, grid_x, grid_y, grid_z, x, y,
                                                           z, shared_bytes, stream, listed, extra));
}

static CUresult launch_cooperative(CUfunction function, unsigned grid_x, unsigned grid_y,
                                   unsigned grid_z, unsigned x, unsigned y, unsigned z,
                                   unsigned shared_bytes, CUstream stream, void **listed)
{
    if (needs_no_check())
        return below->cuLaunchCooperativeKernel(function, grid_x, grid_y, grid_z, x, y, z,
                                                shared_bytes, stream, listed);
    struct launch launch;
    CUresult result = launch_begin(&launch, function);
    return result
               ? result
               : launch_end(&launch,
                            below->cuLaunchCooperativeKernel(function, grid_x, grid_y, grid_z, x, y,
                                                             z, shared_bytes, stream, listed));
}

static CUresult launch_configured(const CUlaunchConfig *config, CUfunction function, void **listed,
                                  void **extra)
{
    if (needs_no_check())
        return below->cuLaunchKernelEx(config, function, listed, extra);
    struct launch launch;
    CUresult result = launch_begin(&launch, function);
    return result ? result
                  : launch_end(&launch, below->cuLaunchKernelEx(config, function, listed, extra));
}

void quota_wrap_code(struct driver *table)
{
    table->cuModuleLoadDataEx = load_module;
    table->cuModuleUnload = unload_module;
    table->cuLibraryLoadData = load_library;
    table->cuLibraryUnload = unload_library;
    table->cuModuleGetFunction = get_function;
    table->cuModuleGetGlobal_v2 = get_variable;
    table->cuLibraryGetGlobal = get_library_variable;
    table->cuLibraryGetModule = get_library_module;
    table->cuKernelGetFunction = get_kernel_function;
    table->cuFuncLoad = load_function;
    table->cuLaunchKernel = launch_kernel;
    table->cuLaunchCooperativeKernel = launch_cooperative;
    table->cuLaunchKernelEx = launch_configured;
}
