#include "client/state/functions.h"

#include <stdlib.h>

#include "base/handle_map.h"

#define ASSIGNMENT_LIMIT 16

static struct handle_map functions;
static struct handle_map families;  // by the hash of the name
static struct handle_map kernels;   // handle -> library
static struct handle_map libraries; // handle -> its first kernel, or else itself
static struct handle_map modules;   // handle -> itself
uint64_t function_drops;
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

static uint64_t hash_of_name(const char *name)
{
    return hash_bytes(0, name, strlen(name)) | 1;
}

void library_note(CUlibrary library, CUkernel first_kernel)
{
    if (library)
        handle_map_put(&libraries, (uintptr_t)library, first_kernel ?: (void *)library);
}

CUkernel library_first_kernel(CUlibrary library, const char *name)
{
    CUfunction first = handle_map_get(&libraries, (uintptr_t)library);
    const struct function *function = first && kernel_library(first) ? function_find(first) : NULL;
    return function && function->family->name_hash == hash_of_name(name) ? (CUkernel)first : NULL;
}

bool library_drop(CUlibrary library)
{
    handle_map_sweep(&kernels, is_same, library);
    return handle_map_take(&libraries, (uintptr_t)library);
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
    function_drops++;
    scope_change(SCOPE_FUNCTION);
}

void functions_drop_of(const void *owner)
{
    handle_map_sweep(&functions, drop_if_owned, (void *)owner);
    handle_map_take(&modules, (uintptr_t)owner);
    function_drops++;
    clocks.changes++;
}

const struct function *function_find(CUfunction handle)
{
    assert(this_thread.holds_state_lock);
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
    struct function_facts facts = {.name_hash = hash_of_name(name)};
    function_note(handle, owner, &facts, NULL);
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

struct assignment *family_setting(const struct family *family, const struct assignment *wanted)
{
    for (unsigned i = 0; i < family->setting_count; i++)
        if (family->settings[i].attribute == wanted->attribute &&
            family->settings[i].device == wanted->device)
            return &family->settings[i];
    return NULL;
}

// The hash returns to an earlier value when the settings do, so a library that switches an
// attribute back and forth keeps its remembered launches.
void family_apply(struct family *family, const struct assignment *wanted)
{
    if (!family->settings)
        family->settings = calloc(ASSIGNMENT_LIMIT, sizeof *family->settings);
    struct assignment *setting = family->settings ? family_setting(family, wanted) : NULL;
    if (!setting && family->settings && family->setting_count < ASSIGNMENT_LIMIT)
        setting = &family->settings[family->setting_count++];
    else if (!setting || setting->route != wanted->route)
        family->salt = clocks.changes;
    if (setting)
        *setting = *wanted;
    family->hash = hash_word(0, family->salt);
    for (unsigned i = 0; family->settings && i < family->setting_count; i++)
        family->hash = hash_word(hash_word(family->hash, family->settings[i].route),
                                 (uint64_t)family->settings[i].value);
}
