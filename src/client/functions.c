#include "client/functions.h"

#include <stdlib.h>

#include "base/handle_map.h"
#include "client/memo.h"

#define USUAL_PARAMETER_LIMIT 64
#define ASSIGNMENT_LIMIT 16

// `route` tells through which handle and call the value was set.
struct assignment {
    int attribute;
    CUdevice device;
    uint64_t route;
    int value;
};

// All handles with one name. A kernel and its functions share attributes in ways that only the
// driver knows, so whatever is set on one counts as a change to them all.
struct family {
    uint64_t salt; // replaced when the settings below no longer tell the whole state
    uint64_t hash;
    unsigned changes_under_way;
    unsigned setting_count;
    struct assignment *settings;
};

static struct handle_map functions;
static struct handle_map families; // by the hash of the name
static struct handle_map kernels;  // handle -> library
static uint64_t drops;

void kernels_note(const CUkernel *handles, size_t count, CUlibrary library)
{
    for (size_t i = 0; i < count; i++)
        handle_map_put(&kernels, (uintptr_t)handles[i], library);
}

static bool is_same(void *value, void *other)
{
    return value == other;
}

void kernels_drop_all(CUlibrary library)
{
    handle_map_sweep(&kernels, is_same, library);
}

static bool drop_family(void *family, void *unused)
{
    (void)unused;
    free(((struct family *)family)->settings);
    free(family);
    return true;
}

// Unloading is rare, and describing a function again costs one round trip.
void functions_drop_all(void)
{
    handle_map_free_all(&functions);
    handle_map_sweep(&families, drop_family, NULL);
    drops++;
    scope_change(SCOPE_FUNCTION);
}

static CUresult describe(CUfunction handle, bool is_kernel, struct function **function,
                         uint64_t *name_hash)
{
    struct function_facts facts = {.parameter_count = USUAL_PARAMETER_LIMIT};
    struct function *grown = NULL;
    CUresult result = CUDA_SUCCESS;
    for (size_t capacity = 0; !result && capacity < facts.parameter_count;) {
        capacity = facts.parameter_count;
        free(grown);
        grown = malloc(sizeof *grown + smaller(capacity, MIB) * sizeof *grown->places);
        result = grown && capacity <= MIB
                     ? remote_cvDescribeFunction(handle, is_kernel, &facts, grown->places, capacity)
                     : CUDA_ERROR_OUT_OF_MEMORY;
    }
    if (result) {
        free(grown);
        return result;
    }
    grown->parameter_count = facts.parameter_count;
    *function = realloc(grown, sizeof *grown + facts.parameter_count * sizeof *grown->places);
    if (!*function)
        *function = grown;
    *name_hash = facts.name_hash | 1;
    return CUDA_SUCCESS;
}

static bool add(CUfunction handle, struct function *function, uint64_t name_hash)
{
    function->family = handle_map_get(&families, name_hash);
    if (!function->family) {
        function->family = calloc(1, sizeof *function->family);
        if (!function->family || !handle_map_put(&families, name_hash, function->family)) {
            free(function->family);
            return false;
        }
    }
    return handle_map_put(&functions, (uintptr_t)handle, function);
}

const struct function *function_find_or_describe(CUfunction handle, CUresult *error)
{
    struct function *function = handle_map_get(&functions, (uintptr_t)handle);
    if (function)
        return function;
    bool is_kernel = handle_map_get(&kernels, (uintptr_t)handle);
    uint64_t name_hash;
    state_unlock();
    CUresult result =
        handle ? describe(handle, is_kernel, &function, &name_hash) : CUDA_ERROR_INVALID_HANDLE;
    state_lock();
    const struct function *rival = handle_map_get(&functions, (uintptr_t)handle);
    if (!result && !rival && add(handle, function, name_hash))
        return function;
    free(function);
    if (error && !rival)
        *error = result ? result : CUDA_ERROR_OUT_OF_MEMORY;
    return rival;
}

uint64_t function_settings(const struct function *function)
{
    return function->family->hash;
}

bool function_is_settled(const struct function *function)
{
    return !function->family->changes_under_way;
}

CUresult function_attribute(CUfunction handle, CUfunction_attribute attribute, int *value)
{
    state_lock();
    bool is_kernel = handle_map_get(&kernels, (uintptr_t)handle);
    state_unlock();
    CUresult result =
        is_kernel ? remote_cuKernelGetFunction(&handle, (CUkernel)handle) : CUDA_SUCCESS;
    return result ? result : remote_cuFuncGetAttribute(value, attribute, handle);
}

static struct assignment *setting_for(const struct family *family, const struct assignment *wanted)
{
    for (unsigned i = 0; i < family->setting_count; i++)
        if (family->settings[i].attribute == wanted->attribute &&
            family->settings[i].device == wanted->device)
            return &family->settings[i];
    return NULL;
}

// The hash returns to an earlier value when the settings do, so a library that switches an
// attribute back and forth keeps its remembered launches.
static void apply(struct family *family, const struct assignment *wanted)
{
    if (!family->settings)
        family->settings = calloc(ASSIGNMENT_LIMIT, sizeof *family->settings);
    struct assignment *setting = family->settings ? setting_for(family, wanted) : NULL;
    if (!setting && family->settings && family->setting_count < ASSIGNMENT_LIMIT)
        setting = &family->settings[family->setting_count++];
    else if (!setting || setting->route != wanted->route)
        family->salt = clocks.changes;
    if (setting)
        *setting = *wanted;
    family->hash = hash_word(0, family->salt);
    for (unsigned i = 0; i < family->setting_count; i++)
        family->hash = hash_word(hash_word(family->hash, family->settings[i].route),
                                 (uint64_t)family->settings[i].value);
}

static CUresult send_setting(CUfunction handle, CUdevice device, int attribute, int value,
                             bool known_good)
{
    struct call call;
    call_begin(&call, CALL_cvSetAttribute);
    int64_t words[] = {(intptr_t)handle, device, attribute, value};
    put_value(&call.message, words, sizeof words);
    call.may_defer = known_good;
    return call_end(&call, call_send(&call));
}

// `device` is negative for a function, which belongs to the current context.
static CUresult set_attribute(CUfunction handle, CUdevice device, int attribute, int value)
{
    if (!connection_started())
        return CUDA_ERROR_NOT_INITIALIZED;
    const struct context *context = device < 0 ? this_thread.context : NULL;
    uint64_t route[] = {(uintptr_t)handle, (uintptr_t)context, device, attribute};
    struct assignment wanted = {
        .attribute = attribute == ATTRIBUTE_CACHE_CONFIG // the two may be one setting
                         ? CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
                         : attribute,
        .device = context ? context->device : device,
        .route = hash_bytes(0, route, sizeof route),
        .value = value};

    state_lock();
    const struct function *function = function_find_or_describe(handle, NULL);
    struct family *family = function ? function->family : NULL;
    const struct assignment *now = family ? setting_for(family, &wanted) : NULL;
    if (now && now->route == wanted.route && now->value == value && !family->changes_under_way &&
        may_shortcut()) {
        state_unlock();
        return CUDA_SUCCESS;
    }
    struct memo_key accepted =
        memo_key_make(CALL_cvSetAttribute, SCOPE_FUNCTION, wanted.route, &value, sizeof value);
    bool known_good = memo_has(&accepted);
    bool contested = family && family->changes_under_way++;
    uint64_t drops_before = drops;
    clocks.changes++;
    state_unlock();

    CUresult result = send_setting(handle, device, attribute, value, known_good);

    state_lock();
    accepted.changes = ++clocks.changes;
    if (!family || drops != drops_before) {
        functions_drop_all();
    } else {
        // If two threads set at once, which value won is unknown: no route is like this one.
        if (--family->changes_under_way || contested)
            wanted.route = clocks.changes;
        if (!result)
            apply(family, &wanted);
    }
    state_unlock();
    if (!result && !known_good)
        memo_store(&accepted, NULL, 0);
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
