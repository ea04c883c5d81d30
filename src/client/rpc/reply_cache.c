#include "client/rpc/reply_cache.h"

#include <stdlib.h>

#include "base/handle_map.h"

#define CACHED_BYTES_LIMIT (8 * MIB)

struct entry {
    uint64_t stamp;
    uint32_t key_size;
    uint32_t reply_size;
    uint8_t bytes[]; // the key, then the reply
};

static struct handle_map entries;
static size_t cached_bytes;

struct cache_key cache_key_make(enum call_number call, enum scope scope, uint64_t salt,
                                const void *bytes, size_t size)
{
    uint64_t stamp = hash_word(hash_word(hash_word(0, call), clocks.scopes[scope]), salt);
    if (scope == SCOPE_LIMITS)
        stamp = hash_word(stamp, clocks.scopes[SCOPE_FUNCTION]);
    if (scope != SCOPE_DEVICE)
        stamp = hash_word(stamp, (uintptr_t)this_thread.context);
    return (struct cache_key){stamp, clocks.changes, bytes, size};
}

static uint64_t hash_of(const struct cache_key *key)
{
    return hash_bytes(key->stamp, key->bytes, key->size) | 1;
}

static const struct entry *find(const struct cache_key *key)
{
    const struct entry *entry = handle_map_get(&entries, hash_of(key));
    bool same = entry && entry->stamp == key->stamp && entry->key_size == key->size &&
                memcmp(entry->bytes, key->bytes, key->size) == 0;
    return same ? entry : NULL;
}

bool cache_has(const struct cache_key *key)
{
    return find(key);
}

bool cache_fetch(const struct cache_key *key, struct call *call)
{
    const struct entry *entry = find(key);
    if (entry) {
        put_value(&call->answer, entry->bytes + entry->key_size, entry->reply_size);
        call->reply = reader_of(&call->answer, 0);
    }
    return entry;
}

static bool ignores_settings(enum call_number call)
{
    return call == CALL_cuKernelGetFunction || call == CALL_cuKernelGetLibrary ||
           call == CALL_cuKernelGetName || call == CALL_cuKernelGetParamInfo ||
           call == CALL_cuFuncGetModule || call == CALL_cuFuncGetName ||
           call == CALL_cuFuncGetParamInfo;
}

// Occupancy also depends on the context's cache settings.
uint64_t salt_for_settings(const struct function *function)
{
    return hash_word(function_settings(function), clocks.scopes[SCOPE_CONTEXT]);
}

bool salt_for_function(enum call_number call, struct reader arguments,
                       const struct function *function, uint64_t *salt)
{
    if (!function || !function_is_settled(function))
        return false;
    if (ignores_settings(call))
        *salt = function->serial;
    else if (call ==
                 CALL_cuFuncGetAttribute && // each first launch asks this, often after a setting
             take_word(&arguments) == CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH)
        *salt = function_cluster_settings(function);
    else
        *salt = salt_for_settings(function);
    return true;
}

void cache_store_locked(const struct cache_key *key, const void *reply, size_t size)
{
    size_t bytes = sizeof(struct entry) + key->size + size;
    struct entry *entry =
        bytes < CACHED_BYTES_LIMIT && key->changes == clocks.changes ? malloc(bytes) : NULL;
    if (!entry)
        return;
    *entry = (struct entry){key->stamp, (uint32_t)key->size, (uint32_t)size};
    memcpy(entry->bytes, key->bytes, key->size);
    if (size)
        memcpy(entry->bytes + key->size, reply, size);
    cached_bytes += bytes;
    if (cached_bytes > CACHED_BYTES_LIMIT) {
        handle_map_free_all(&entries);
        cached_bytes = bytes;
    }
    free(handle_map_take(&entries, hash_of(key)));
    if (!handle_map_put(&entries, hash_of(key), entry))
        free(entry);
}

void cache_store(const struct cache_key *key, const void *reply, size_t size)
{
    state_lock();
    cache_store_locked(key, reply, size);
    state_unlock();
}

void cache_keep_answer(const struct batch *batch, const struct batch_answer *answer,
                       CUfunction function)
{
    enum scope scope = call_traits[answer->call].remember;
    uint64_t salt = 0;
    if (!answer->arguments.at)
        return;
    if (scope == SCOPE_FUNCTION &&
        !((batch->saw_settings || ignores_settings(answer->call)) &&
          salt_for_function(answer->call, answer->arguments, function_find(function), &salt)))
        return;
    struct cache_key key = cache_key_make(answer->call, scope, salt, answer->arguments.at,
                                          (size_t)(answer->arguments.end - answer->arguments.at));
    key.changes = batch->changes;
    cache_store_locked(&key, answer->outputs.at,
                       (size_t)(answer->outputs.end - answer->outputs.at));
}
