#include "client/memo.h"

#include <stdlib.h>

#include "base/handle_map.h"
#include "client/channels.h"
#include "client/functions.h"
#include "client/prefetch.h"
#include "client/streams.h"

#define MEMO_BYTES_LIMIT (8 * MIB)

struct memo {
    uint64_t stamp;
    uint32_t key_size;
    uint32_t reply_size;
    uint8_t bytes[]; // the key, then the reply
};

static struct handle_map memos;
static size_t memo_bytes;

struct memo_key memo_key_make(enum call_number call, enum scope scope, uint64_t salt,
                              const void *bytes, size_t size)
{
    uint64_t stamp = hash_word(hash_word(hash_word(0, call), clocks.scopes[scope]), salt);
    if (scope != SCOPE_DEVICE)
        stamp = hash_word(stamp, (uintptr_t)this_thread.context);
    return (struct memo_key){stamp, clocks.changes, bytes, size};
}

static uint64_t hash_of(const struct memo_key *key)
{
    return hash_bytes(key->stamp, key->bytes, key->size) | 1;
}

static const struct memo *find(const struct memo_key *key)
{
    const struct memo *memo = handle_map_get(&memos, hash_of(key));
    bool same = memo && memo->stamp == key->stamp && memo->key_size == key->size &&
                memcmp(memo->bytes, key->bytes, key->size) == 0;
    return same ? memo : NULL;
}

bool memo_has(const struct memo_key *key)
{
    return find(key);
}

static bool ignores_settings(enum call_number call)
{
    return call == CALL_cuKernelGetFunction || call == CALL_cuKernelGetLibrary ||
           call == CALL_cuKernelGetName || call == CALL_cuKernelGetParamInfo ||
           call == CALL_cuFuncGetModule || call == CALL_cuFuncGetName ||
           call == CALL_cuFuncGetParamInfo;
}

static bool salt_for_function(enum call_number call, struct reader arguments,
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
    else // occupancy also depends on the context's cache settings
        *salt = hash_word(function_settings(function), clocks.scopes[SCOPE_CONTEXT]);
    return true;
}

static bool salt_for(struct call *call, enum scope scope, uint64_t *salt)
{
    if (scope == SCOPE_FUNCTION)
        return salt_for_function(call->number,
                                 reader_of(&call->message, sizeof(struct request_header)),
                                 function_identify(call->function), salt);
    if (scope == SCOPE_STREAM && stream_is_per_thread(call->stream)) {
        this_thread.channel->own_stream_used = true;
        *salt = this_thread.channel->tenancy;
    }
    return true;
}

static enum recall look_up(struct call *call, struct memo_key *key)
{
    enum scope scope = call_traits[call->number].remember;
    if (scope == SCOPE_DEVICE ? !connection.shortcuts : !may_shortcut())
        return RECALL_BARRED;
    enum recall found = RECALL_BARRED;
    uint64_t salt = 0;
    state_lock();
    if (salt_for(call, scope, &salt)) {
        *key = memo_key_make(call->number, scope, salt,
                             call->message.bytes + sizeof(struct request_header),
                             call->message.size - sizeof(struct request_header));
        const struct memo *memo = find(key);
        found = memo ? RECALL_FOUND : RECALL_MISSING;
        if (memo) {
            put_value(&call->answer, memo->bytes + memo->key_size, memo->reply_size);
            call->reply = reader_of(&call->answer, 0);
        }
    }
    state_unlock();
    return found;
}

enum recall memo_recall(struct call *call, struct memo_key *key)
{
    enum recall found = look_up(call, key);
    return found == RECALL_MISSING && prefetch_around(call) ? look_up(call, key) : found;
}

static void store(const struct memo_key *key, const void *reply, size_t size)
{
    size_t bytes = sizeof(struct memo) + key->size + size;
    struct memo *memo =
        bytes < MEMO_BYTES_LIMIT && key->changes == clocks.changes ? malloc(bytes) : NULL;
    if (!memo)
        return;
    *memo = (struct memo){key->stamp, (uint32_t)key->size, (uint32_t)size};
    memcpy(memo->bytes, key->bytes, key->size);
    if (size)
        memcpy(memo->bytes + key->size, reply, size);
    memo_bytes += bytes;
    if (memo_bytes > MEMO_BYTES_LIMIT) {
        handle_map_free_all(&memos);
        memo_bytes = bytes;
    }
    free(handle_map_take(&memos, hash_of(key)));
    if (!handle_map_put(&memos, hash_of(key), memo))
        free(memo);
}

void memo_store(const struct memo_key *key, const void *reply, size_t size)
{
    state_lock();
    store(key, reply, size);
    state_unlock();
}

void memo_keep_answer(const struct batch *batch, const struct batch_answer *answer,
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
    struct memo_key key = memo_key_make(answer->call, scope, salt, answer->arguments.at,
                                        (size_t)(answer->arguments.end - answer->arguments.at));
    key.changes = batch->changes;
    store(&key, answer->outputs.at, (size_t)(answer->outputs.end - answer->outputs.at));
}
