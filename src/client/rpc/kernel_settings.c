#include "client/rpc/kernel_settings.h"

#include "client/rpc/reply_cache.h"

#define SHARED_BYTES CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
#define LARGE_CLUSTERS CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
#define CARVEOUT CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
#define QUESTION_WORDS 4

_Static_assert(CU_FUNC_ATTRIBUTE_MAX < 32, "each attribute has a bit");

static bool knows(const struct kernel_setting *setting, int attribute)
{
    return setting->known >> attribute & 1;
}

static struct cache_key key_of(const struct kernel_setting *setting, int attribute,
                               uint64_t words[QUESTION_WORDS])
{
    words[0] = (uint32_t)attribute;
    words[1] = (uintptr_t)setting->kernel;
    words[2] = (uint32_t)setting->device;
    words[3] = sizeof(int);
    return cache_key_make(CALL_cuKernelGetAttribute, SCOPE_FUNCTION,
                          salt_for_settings(function_find(setting->kernel)), words,
                          QUESTION_WORDS * sizeof *words);
}

// Whether a kernel can have large clusters depends on the GPU and on what it was compiled for.
static struct cache_key precedent_key(const struct kernel_setting *setting)
{
    uint64_t kind = hash_word(
        hash_word(hash_word(0, setting->device), setting->values[CU_FUNC_ATTRIBUTE_BINARY_VERSION]),
        setting->values[CU_FUNC_ATTRIBUTE_PTX_VERSION]);
    return cache_key_make(CALL_cvSetAttribute, SCOPE_DEVICE, kind, &setting->value,
                          sizeof setting->value);
}

static bool goes_by_precedent(const struct kernel_setting *setting)
{
    return setting->attribute == LARGE_CLUSTERS &&
           knows(setting, CU_FUNC_ATTRIBUTE_BINARY_VERSION) &&
           knows(setting, CU_FUNC_ATTRIBUTE_PTX_VERSION);
}

static bool changes_nothing_else(const struct kernel_setting *setting)
{
    return setting->attribute == SHARED_BYTES ||
           (setting->attribute == LARGE_CLUSTERS && setting->value == 1) ||
           (setting->attribute == CARVEOUT && setting->value == CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
}

void kernel_setting_begin(struct kernel_setting *setting)
{
    if (!changes_nothing_else(setting) || !function_is_settled(function_find(setting->kernel)) ||
        !may_shortcut())
        return;
    for (int attribute = 0; attribute < CU_FUNC_ATTRIBUTE_MAX; attribute++) {
        uint64_t words[QUESTION_WORDS];
        struct cache_key key = key_of(setting, attribute, words);
        struct call call;
        call_begin(&call, CALL_cuKernelGetAttribute);
        if (cache_fetch(&key, &call)) {
            take_output(&call.reply, &setting->values[attribute], sizeof(int));
            setting->known |= 1U << attribute;
        }
        call_end(&call, CUDA_SUCCESS);
    }
    struct cache_key precedent = precedent_key(setting);
    setting->has_precedent = goes_by_precedent(setting) && cache_has(&precedent);
}

bool kernel_setting_is_valid(const struct kernel_setting *setting)
{
    int most;
    if (setting->attribute == CARVEOUT)
        return knows(setting, CARVEOUT);
    if (setting->attribute != SHARED_BYTES)
        return setting->has_precedent;
    return knows(setting, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES) && setting->value >= 0 &&
           !rpc_cuDeviceGetAttribute(&most, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                                     setting->device) &&
           setting->value <= most - setting->values[CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES];
}

void kernel_setting_end(struct kernel_setting *setting)
{
    if (!setting->known)
        return;
    struct cache_key precedent = precedent_key(setting);
    if (goes_by_precedent(setting))
        cache_store_locked(&precedent, NULL, 0);
    setting->values[setting->attribute] = setting->value;
    for (int attribute = 0; attribute < CU_FUNC_ATTRIBUTE_MAX; attribute++) {
        uint64_t words[QUESTION_WORDS];
        struct cache_key key = key_of(setting, attribute, words);
        const uint64_t reply[] = {sizeof(int), (uint32_t)setting->values[attribute]};
        if (knows(setting, attribute))
            cache_store_locked(&key, reply, sizeof reply);
    }
}
