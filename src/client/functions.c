#include "client/functions.h"

#include <stdlib.h>

#include "base/handle_map.h"
#include "client/batch.h"
#include "client/memo.h"
#include "client/prefetch.h"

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
    uint64_t name_hash;
    size_t members;
    uint64_t salt; // replaced when the settings below no longer tell the whole state
    uint64_t hash;
    uint64_t cluster_changes;
    unsigned changes_under_way;
    unsigned setting_count;
    struct assignment *settings;
};

static struct handle_map functions;
static struct handle_map families; // by the hash of the name
static struct handle_map kernels;  // handle -> library
static struct handle_map modules;  // handle -> itself
static uint64_t drops;
static uint64_t last_serial;

void kernels_note(const CUkernel *handles, size_t count, CUlibrary library)
{
    for (size_t i = 0; i < count; i++)
        handle_map_put(&kernels, (uintptr_t)handles[i], library);
}

CUlibrary kernel_library(CUfunction handle)
{
    return handle_map_get(&kernels, (uintptr_t)handle);
}

static bool is_same(void *value, void *other)
{
    return value == other;
}

void kernels_drop_all(CUlibrary library)
{
    handle_map_sweep(&kernels, is_same, library);
}

void module_note(CUmodule module)
{
    if (module)
        handle_map_put(&modules, (uintptr_t)module, module);
}

bool module_is_noted(CUmodule module)
{
    return handle_map_get(&modules, (uintptr_t)module);
}

static struct family *family_join(uint64_t name_hash)
{
    struct family *family = handle_map_get(&families, name_hash);
    if (!family) {
        family = calloc(1, sizeof *family);
        if (!family || !handle_map_put(&families, name_hash, family)) {
            free(family);
            return NULL;
        }
        family->name_hash = name_hash;
    }
    family->members++;
    return family;
}

static bool drop(void *record, void *unused)
{
    (void)unused;
    struct family *family = ((struct function *)record)->family;
    free(record);
    if (!--family->members) {
        handle_map_take(&families, family->name_hash);
        free(family->settings);
        free(family);
    }
    return true;
}

static bool drop_if_owned(void *record, void *owner)
{
    const struct function *function = record;
    return (!function->owner || function->owner == owner) && drop(record, NULL);
}

static bool always(void *value, void *unused)
{
    (void)value, (void)unused;
    return true;
}

void functions_drop_all(void)
{
    handle_map_sweep(&functions, drop, NULL);
    handle_map_sweep(&modules, always, NULL);
    drops++;
    scope_change(SCOPE_FUNCTION);
}

void functions_drop_of(const void *owner)
{
    handle_map_sweep(&functions, drop_if_owned, (void *)owner);
    handle_map_take(&modules, (uintptr_t)owner);
    drops++;
    clocks.changes++;
}

const struct function *function_find(CUfunction handle)
{
    return handle_map_get(&functions, (uintptr_t)handle);
}

void function_note(CUfunction handle, const void *owner, const struct function_facts *facts,
                   const struct parameter_place *places)
{
    uint64_t name_hash = facts->name_hash | 1;
    struct function *old = handle_map_get(&functions, (uintptr_t)handle);
    if (old && old->family->name_hash != name_hash) {
        functions_drop_all(); // what was set on it counted for the wrong family
        old = NULL;
    }
    if (!handle || (old && (old->has_layout || !places)))
        return;
    size_t count = places ? facts->parameter_count : 0;
    struct function *function = malloc(sizeof *function + count * sizeof *places);
    struct family *family = function ? family_join(name_hash) : NULL;
    if (!family) {
        free(function);
        return;
    }
    CUlibrary library = kernel_library(handle);
    *function = (struct function){.family = family,
                                  .owner = library ? library : owner,
                                  .serial = old ? old->serial : ++last_serial,
                                  .has_layout = places,
                                  .parameter_count = count};
    if (count)
        memcpy(function->places, places, count * sizeof *places);
    struct function *spare =
        handle_map_put(&functions, (uintptr_t)handle, function) ? old : function;
    if (spare)
        drop(spare, NULL);
}

void function_note_name(CUfunction handle, const void *owner, const char *name)
{
    struct function_facts facts = {.name_hash = hash_bytes(0, name, strlen(name))};
    function_note(handle, owner, &facts, NULL);
}

// The caller frees `places`, whatever the result.
static CUresult describe(CUfunction handle, bool is_kernel, struct function_facts *facts,
                         struct parameter_place **places)
{
    *facts = (struct function_facts){.parameter_count = USUAL_PARAMETER_LIMIT};
    CUresult result = handle ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
    for (size_t capacity = 0; !result && capacity < facts->parameter_count;) {
        capacity = facts->parameter_count;
        free(*places);
        *places = capacity <= MIB ? malloc(capacity * sizeof **places) : NULL;
        result = *places ? rpc_cvDescribeFunction(handle, is_kernel, facts, *places, capacity)
                         : CUDA_ERROR_OUT_OF_MEMORY;
    }
    return result;
}

static const struct function *find_with_layout(CUfunction handle)
{
    const struct function *function = function_find(handle);
    return function && function->has_layout ? function : NULL;
}

const struct function *function_find_or_describe(CUfunction handle, CUresult *error)
{
    const struct function *function = find_with_layout(handle);
    if (function)
        return function;
    bool is_kernel = kernel_library(handle);
    struct function_facts facts;
    struct parameter_place *places = NULL;
    state_unlock();
    CUresult result = describe(handle, is_kernel, &facts, &places);
    state_lock();
    if (!result)
        function_note(handle, NULL, &facts, places);
    free(places);
    function = find_with_layout(handle);
    if (error && !function)
        *error = result ? result : CUDA_ERROR_OUT_OF_MEMORY;
    return function;
}

static void ask_unlocked(void (*prefetch)(CUfunction, bool), CUfunction handle)
{
    if (!handle || !batches_work())
        return;
    bool is_kernel = kernel_library(handle);
    state_unlock();
    prefetch(handle, is_kernel);
    state_lock();
}

const struct function *function_identify(CUfunction handle)
{
    const struct function *function = function_find(handle);
    if (function)
        return function;
    ask_unlocked(prefetch_name, handle);
    function = function_find(handle);
    return function ? function : function_find_or_describe(handle, NULL);
}

const struct function *function_prepare_launch(CUfunction handle, CUresult *error)
{
    const struct function *function = find_with_layout(handle);
    if (function)
        return function;
    if (!open_captures)
        ask_unlocked(prefetch_for_launch, handle);
    return function_find_or_describe(handle, error);
}

uint64_t function_settings(const struct function *function)
{
    return hash_word(hash_word(0, function->serial), function->family->hash);
}

uint64_t function_cluster_settings(const struct function *function)
{
    return hash_word(hash_word(0, function->serial), function->family->cluster_changes);
}

bool function_is_settled(const struct function *function)
{
    return !function->family->changes_under_way;
}

CUresult function_attribute(CUfunction handle, CUfunction_attribute attribute, int *value)
{
    state_lock();
    bool is_kernel = kernel_library(handle);
    state_unlock();
    CUresult result = is_kernel ? rpc_cuKernelGetFunction(&handle, (CUkernel)handle) : CUDA_SUCCESS;
    return result ? result : rpc_cuFuncGetAttribute(value, attribute, handle);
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
    CUresult result = call_send(&call);
    if (call.deferred) {
        state_lock();
        batch_note_queued_setting();
        state_unlock();
    }
    return call_end(&call, result);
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
    const struct assignment *now = family ? setting_for(family, &wanted) : NULL;
    if (now && now->route == wanted.route && now->value == value && !family->changes_under_way &&
        may_shortcut()) {
        state_unlock();
        return CUDA_SUCCESS;
    }
    struct memo_key accepted =
        memo_key_make(CALL_cvSetAttribute, SCOPE_FUNCTION, wanted.route, &value, sizeof value);
    bool known_good = family && memo_has(&accepted);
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
        family->cluster_changes += attribute >= CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET;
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
