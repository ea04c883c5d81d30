#include "client/call.h"

#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "client/channels.h"
#include "client/memo.h"
#include "client/mirrors.h"
#include "client/order.h"
#include "client/remote.h"
#include "client/stats.h"
#include "client/streams.h"

#define OUTPUT_PIECE_BYTES (4 * KIB)

// Device printf and assertions go wherever the program's streams point now.
static void print_device_output(void)
{
    static pthread_mutex_t printing = PTHREAD_MUTEX_INITIALIZER;
    char text[OUTPUT_PIECE_BYTES];
    size_t size = 0;
    int descriptor = 0;
    pthread_mutex_lock(&printing);
    while (!rpc_cvTakeOutput(&descriptor, text, sizeof text, &size) && size)
        fwrite(text, 1, smaller(size, sizeof text), descriptor == STDOUT_FILENO ? stdout : stderr);
    fflush(stdout);
    pthread_mutex_unlock(&printing);
}

static CUresult await_reply(struct call *call, struct channel *channel)
{
    channel_doze_through_backlog(channel);
    if (!channel_receive(&channel->end, &call->answer, sizeof(struct reply_header)))
        return connection_lose();
    call->reply = reader_of(&call->answer, sizeof(struct reply_header));
    CUresult result = ((const struct reply_header *)call->answer.bytes)->result;
    if (result && connection.status->poison)
        connection_explain_failure();
    return result;
}

static CUresult transmit(struct call *call, const struct call_traits *traits)
{
    struct thread *thread = call->thread;
    size_t arguments_end = call->message.size;
    order_call(call);
    if (call->message.failed)
        return CUDA_ERROR_OUT_OF_MEMORY;
    // The worker's thread cannot enter a destroyed context, so the call runs without one.
    bool context_is_gone = thread->context && thread->context->destroyed;
    if (stream_is_per_thread(call->stream))
        thread->channel->own_stream_used = true;
    *(struct request_header *)call->message.bytes = (struct request_header){
        .call = call->number,
        .flags = (call->deferred ? REQUEST_DEFERRED : 0) |
                 (thread->per_thread_stream ? REQUEST_PER_THREAD : 0) |
                 (thread->channel->own_stream_used || open_captures ? 0 : REQUEST_ANY_THREAD),
        .capture_mode = thread->capture_mode,
        .context = thread->context && !context_is_gone ? (uintptr_t)thread->context->handle : 0,
        .follow_count = (call->message.size - arguments_end) / sizeof(uint64_t),
    };
    bool sent = channel_send(&thread->channel->end, &call->message);
    call->message.size = arguments_end;
    if (!sent)
        return connection_lose();
    if (call->deferred)
        return CUDA_SUCCESS;
    CUresult result = await_reply(call, thread->channel);
#ifdef __SANITIZE_THREAD__
    // A finished host function comes before this reply by way of the worker, which it cannot see.
    (void)atomic_load(&callbacks_outstanding);
#endif
    if (traits->effect == EFFECT_WORK || traits->forget)
        order_call_returned(call);
    return context_is_gone && result == CUDA_ERROR_INVALID_CONTEXT ? CUDA_ERROR_CONTEXT_IS_DESTROYED
                                                                   : result;
}

// Host memory and printed text are brought up to date around the call.
static CUresult send_in_step(struct call *call, const struct call_traits *traits)
{
    bool mirrors = mirrors_exist() && traits->effect != EFFECT_QUERY;
    CUresult result = mirrors ? mirrors_before(call) : CUDA_SUCCESS;
    if (result)
        return result;
    if (connection.remote)
        remote_before(call);
    int64_t began = stats_enabled ? clock_ns() : 0;
    result = transmit(call, traits);
    if (stats_enabled)
        stats_record(call, began, result);
    if (call->deferred)
        return result;
    if (traits->effect != EFFECT_QUERY && mirrors_exist())
        mirrors_pull();
    if (connection.status->has_output && call->number != CALL_cvTakeOutput)
        print_device_output();
    return result;
}

static CUresult send_or_recall(struct call *call, const struct call_traits *traits)
{
    struct memo_key key;
    enum recall recall = memo_recall(call, &key);
    if (recall == RECALL_FOUND)
        return CUDA_SUCCESS;
    CUresult result = send_in_step(call, traits);
    key.bytes = call->message.bytes + sizeof(struct request_header); // it may have moved
    if (!result && recall == RECALL_MISSING)
        memo_store(&key, call->reply.at, (size_t)(call->reply.end - call->reply.at));
    return result;
}

// As natively. Such a call could wait for the callback that makes it.
static bool is_forbidden_in_callback(const struct call_traits *traits)
{
    return traits->effect == EFFECT_SYNC ||
           (traits->effect == EFFECT_WORK && traits->order != ORDER_NONE);
}

static CUresult attempt(struct call *call)
{
    const struct call_traits *traits = &call_traits[call->number];
    CUresult result = call->starts_connection ? CUDA_SUCCESS : connection_check();
    if (result || call->refusal)
        return result ? result : call->refusal;
    if (call->message.failed)
        return CUDA_ERROR_INVALID_VALUE;
    if (call->thread->in_callback && is_forbidden_in_callback(traits))
        return CUDA_ERROR_NOT_PERMITTED;
    if (!call->thread->channel && (result = channel_acquire()))
        return result;
    return traits->remember ? send_or_recall(call, traits) : send_in_step(call, traits);
}

CUresult call_send(struct call *call)
{
    CUresult result = attempt(call);
    if (result && result != CUDA_ERROR_NOT_READY)
        log_debug("%s failed with error %d", call_traits[call->number].name, result);
    return result;
}
