// The attributes of functions and kernels.
#include "client/api/functions.h"

#include "client/rpc/kernel_settings.h"
#include "client/rpc/prefetch.h"
#include "client/rpc/reply_cache.h"
#include "client/state/contexts.h"

CUresult function_attribute(CUfunction handle, CUfunction_attribute attribute, int *value)
{
    state_lock();
    bool is_kernel = kernel_library(handle);
    state_unlock();
    CUresult result = is_kernel ? rpc_cuKernelGetFunction(&handle, (CUkernel)handle) : CUDA_SUCCESS;
    return result ? result : rpc_cuFuncGetAttribute(value, attribute, handle);
}

static CUresult send_setting(CUfunction handle, CUdevice device, int attribute, int value,
                             bool known_good)
{
    struct call call;
    call_begin(&call, CALL_cvSetAttribute);
    int64_t words[] = {(intptr_t)handle, device, attribute, value};
    put_value(&call.message, words, sizeof words);
    call.may_defer = known_good;
    CUresult result = call_send(&call);
    if (call.deferred) {
        state_lock();
        batch_note_queued_setting();
        state_unlock();
    }
    return call_end(&call, result);
}

static bool is_about_cluster_size(int attribute)
{
    return attribute >= CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET &&
           attribute != CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED;
}

// `device` is negative for a function, which belongs to the current context.
static CUresult set_attribute(CUfunction handle, CUdevice device, int attribute, int value)
{
    if (!connection_started())
        return CUDA_ERROR_NOT_INITIALIZED;
    const struct context *context = device < 0 ? this_thread.context : NULL;
    state_lock();
    const struct function *function = function_identify(handle);
    uint64_t route[] = {function ? function->serial : 0, (uintptr_t)context, device, attribute};
    struct assignment wanted = {
        .attribute = attribute == ATTRIBUTE_CACHE_CONFIG // the two may be one setting
                         ? CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
                         : attribute,
        .device = context ? context->device : device,
        .route = hash_bytes(0, route, sizeof route),
        .value = value};
    struct family *family = function ? function->family : NULL;
    const struct assignment *now = family ? family_setting(family, &wanted) : NULL;
    if (now && now->route == wanted.route && now->value == value && !family->changes_under_way &&
        may_shortcut()) {
        state_unlock();
        return CUDA_SUCCESS;
    }
    struct cache_key accepted =
        cache_key_make(CALL_cvSetAttribute, SCOPE_FUNCTION, wanted.route, &value, sizeof value);
    bool known_good = family && cache_has(&accepted);
    struct kernel_setting setting = {
        .kernel = handle, .device = device, .attribute = attribute, .value = value};
    if (family)
        family->has_function_settings |= device < 0;
    if (family && !family->has_function_settings && !known_good)
        kernel_setting_begin(&setting);
    bool contested = family && family->changes_under_way++;
    uint64_t drops_before = function_drops;
    uint64_t changes_before = clocks.changes++;
    state_unlock();

    bool may_defer = known_good || kernel_setting_is_valid(&setting);
    CUresult result = send_setting(handle, device, attribute, value, may_defer);

    state_lock();
    accepted.changes = ++clocks.changes;
    if (!family || function_drops != drops_before) {
        functions_drop_all();
    } else {
        // If two threads set at once, which value won is unknown: no route is like this one.
        contested |= --family->changes_under_way != 0;
        if (contested)
            wanted.route = clocks.changes;
        family->cluster_changes += is_about_cluster_size(attribute);
        if (!result)
            family_apply(family, &wanted);
        if (!result && !contested && accepted.changes == changes_before + 2)
            kernel_setting_end(&setting);
    }
    state_unlock();
    if (!result && !known_good)
        cache_store(&accepted, NULL, 0);
    return result;
}

CUresult client_cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value)
{
    return (int)attribute < 0 ? CUDA_ERROR_INVALID_VALUE
                              : set_attribute(function, -1, attribute, value);
}

CUresult client_cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config)
{
    return set_attribute(function, -1, ATTRIBUTE_CACHE_CONFIG, config);
}

CUresult client_cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                                     CUdevice device)
{
    if ((int)attribute < 0)
        return CUDA_ERROR_INVALID_VALUE;
    return device < 0 ? CUDA_ERROR_INVALID_DEVICE
                      : set_attribute((CUfunction)kernel, device, attribute, value);
}

CUresult client_cuKernelSetCacheConfig(CUkernel kernel, CUfunc_cache config, CUdevice device)
{
    return device < 0 ? CUDA_ERROR_INVALID_DEVICE
                      : set_attribute((CUfunction)kernel, device, ATTRIBUTE_CACHE_CONFIG, config);
}
