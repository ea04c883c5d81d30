#include "client/rpc/call.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "client/rpc/channels.h"
#include "client/rpc/order.h"
#include "client/rpc/stats.h"
#include "client/state/captures.h"

#define OUTPUT_PIECE_BYTES (4 * KIB)

struct call_hook call_hook;
void (*_Atomic call_fetch_logs)(void);
void (*_Atomic call_release_spares)(const struct call *call);

static pthread_key_t exit_key;

// The stubs depend on this file, so its own two calls are marshalled by hand.
static bool print_next_piece(void)
{
    const uint64_t arguments[] = {OUTPUT_PIECE_BYTES, sizeof(int), sizeof(size_t),
                                  OUTPUT_PIECE_BYTES};
    char text[OUTPUT_PIECE_BYTES];
    size_t size = 0;
    int descriptor = 0;
    struct call call;
    call_begin(&call, CALL_cvTakeOutput);
    put_value(&call.message, arguments, sizeof arguments);
    if (!call_send(&call)) {
        take_output(&call.reply, &descriptor, sizeof descriptor);
        take_output(&call.reply, &size, sizeof size);
        take_output(&call.reply, text, sizeof text);
        fwrite(text, 1, min_u64(size, sizeof text), descriptor == STDOUT_FILENO ? stdout : stderr);
    }
    call_end(&call, CUDA_SUCCESS);
    return size;
}

// Device printf and assertions go wherever the program's streams point now.
static void print_device_output(void)
{
    static pthread_mutex_t printing = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&printing);
    while (print_next_piece())
        ;
    fflush(stdout);
    pthread_mutex_unlock(&printing);
}

static void leave_thread(void *unused)
{
    (void)unused;
    free(this_thread.below);
    this_thread.below = NULL;
    this_thread.depth = 0;
    if (!this_thread.channel)
        return;
    if (this_thread.has_own_stream) {
        struct call call;
        call_begin(&call, CALL_cvRenewChannel);
        call_end(&call, call_send(&call));
    }
    state_lock();
    stream_drop_own();
    state_unlock();
    this_thread.has_own_stream = false;
    channel_release();
}

static void create_exit_key(void)
{
    pthread_key_create(&exit_key, leave_thread);
}

void thread_watch_exit(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_exit_key);
    pthread_setspecific(exit_key, &this_thread);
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
    size_t follow_count = (call->message.size - arguments_end) / sizeof(uint64_t);
    bool joins_capture = call->deferred && call->is_captured;
    if (joins_capture)
        put_word(&call->message, (uintptr_t)call->stream);
    if (call->message.failed)
        return CUDA_ERROR_OUT_OF_MEMORY;
    // The worker's thread cannot enter a destroyed context, so the call runs without one.
    bool context_is_gone = thread->context && thread->context->destroyed;
    if (stream_is_per_thread(call->stream))
        thread->has_own_stream = true;
    *(struct request_header *)call->message.bytes = (struct request_header){
        .call = call->number,
        .flags = (call->deferred ? REQUEST_DEFERRED : 0) | (joins_capture ? REQUEST_CAPTURED : 0) |
                 (thread->per_thread_stream ? REQUEST_PER_THREAD : 0) |
                 (thread->has_own_stream || captures_are_open() ? 0 : REQUEST_ANY_THREAD),
        .capture_mode = thread->capture_mode,
        .context = thread->context && !context_is_gone ? (uintptr_t)thread->context->handle : 0,
        .follow_count = (uint32_t)follow_count,
        .correlation = thread->correlation,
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
    (void)atomic_load(&host_functions_outstanding);
#endif
    if (traits->effect == EFFECT_WORK || traits->forget)
        order_call_returned(call);
    if (result && result != CUDA_ERROR_NOT_READY && captures_are_open())
        order_call_failed(call, result);
    return context_is_gone && result == CUDA_ERROR_INVALID_CONTEXT ? CUDA_ERROR_CONTEXT_IS_DESTROYED
                                                                   : result;
}

// Host memory and printed text are brought up to date around the call.
static CUresult send_in_step(struct call *call)
{
    void (*release_spares)(const struct call *) = call_release_spares;
    if (release_spares)
        release_spares(call);
    if (call_hook.users)
        call_hook.before(call);
    int64_t began = stats_enabled ? clock_ns() : 0;
    CUresult result = transmit(call, &call_traits[call->number]);
    if (stats_enabled)
        stats_record(call, began, result);
    if (call->deferred)
        return result;
    order_call_ended();
    if (call_hook.users)
        call_hook.after(call, result);
    if (connection.status->has_output && call->number != CALL_cvTakeOutput)
        print_device_output();
    void (*fetch_logs)(void) = call_fetch_logs;
    if (result && result != CUDA_ERROR_NOT_READY && fetch_logs && call->number != CALL_cvTakeLog)
        fetch_logs();
    return result;
}

// As natively. Such a call could wait for the callback that makes it.
static bool is_forbidden_in_callback(const struct call_traits *traits)
{
    return traits->effect == EFFECT_SYNC ||
           (traits->effect == EFFECT_WORK && traits->order != ORDER_NONE);
}

CUresult call_admit(struct call *call)
{
    CUresult result = call->starts_connection ? CUDA_SUCCESS : connection_check();
    if (result || call->refusal)
        return result ? result : call->refusal;
    if (call->message.failed)
        return CUDA_ERROR_INVALID_VALUE;
    if (call->thread->in_callback && is_forbidden_in_callback(&call_traits[call->number]))
        return CUDA_ERROR_NOT_PERMITTED;
    if (call->thread->channel)
        return CUDA_SUCCESS;
    thread_watch_exit();
    return channel_acquire();
}

CUresult call_send(struct call *call)
{
    assert(!this_thread.holds_state_lock);
    CUresult result = call_admit(call);
    if (!result)
        result = send_in_step(call);
    if (result && result != CUDA_ERROR_NOT_READY)
        log_debug("%s failed with error %d", call_traits[call->number].name, result);
    return result;
}
