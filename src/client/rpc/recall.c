// Calls whose replies are remembered.
#include "client/rpc/channels.h"
#include "client/rpc/prefetch.h"
#include "client/rpc/reply_cache.h"
#include "client/state/streams.h"
#include "protocol/shapes.h"

enum recall {
    RECALL_FOUND,   // the call's `reply` is ready
    RECALL_MISSING, // the reply can be stored under `key`
    RECALL_BARRED,  // replies may not be reused now
};

static bool salt_for(struct call *call, enum scope scope, uint64_t *salt)
{
    if (scope == SCOPE_FUNCTION)
        return salt_for_function(call->number,
                                 reader_of(&call->message, sizeof(struct request_header)),
                                 function_identify(call->function), salt);
    if (call->number == CALL_cuDeviceGetAttribute) {
        struct reader arguments = reader_of(&call->message, sizeof(struct request_header));
        CUdevice_attribute attribute;
        take_value(&arguments, &attribute, sizeof attribute);
        return !device_attribute_may_change(attribute);
    }
    if (scope == SCOPE_STREAM && stream_is_per_thread(call->stream)) {
        call->thread->has_own_stream = true;
        *salt = call->thread->channel->tenancy;
    }
    return true;
}

static enum recall look_up(struct call *call, struct cache_key *key)
{
    enum scope scope = call_traits[call->number].remember;
    if (scope == SCOPE_DEVICE ? !connection.shortcuts : !may_shortcut())
        return RECALL_BARRED;
    enum recall found = RECALL_BARRED;
    uint64_t salt = 0;
    state_lock();
    if (salt_for(call, scope, &salt)) {
        *key = cache_key_make(call->number, scope, salt,
                              call->message.bytes + sizeof(struct request_header),
                              call->message.size - sizeof(struct request_header));
        found = cache_fetch(key, call) ? RECALL_FOUND : RECALL_MISSING;
    }
    state_unlock();
    return found;
}

CUresult call_recall(struct call *call)
{
    struct cache_key key;
    enum recall recall = call_admit(call) ? RECALL_BARRED : look_up(call, &key);
    if (recall == RECALL_MISSING && prefetch_around(call))
        recall = look_up(call, &key);
    if (recall == RECALL_FOUND)
        return CUDA_SUCCESS;
    CUresult result = call_send(call);
    key.bytes = call->message.bytes + sizeof(struct request_header); // it may have moved
    if (!result && recall == RECALL_MISSING)
        cache_store(&key, call->reply.at, (size_t)(call->reply.end - call->reply.at));
    return result;
}
