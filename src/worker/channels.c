#include "worker/channels.h"

#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "os/thread.h"
#include "worker/api/callbacks.h"
#include "worker/core/driver.h"
#include "worker/core/status.h"
#include "worker/objects/variables.h"
#include "worker/policy/suspend/suspend.h"

// Launches come some 30 µs apart and a wake-up costs half that.
#define IDLE_SPIN_NS NS_PER_MS
#define BURST_PAUSE_NS 600
#define CHANNEL_ARRIVAL_POLL_US 50

struct channel {
    struct request request;
    struct message message;
    struct channel_end end;
    uint64_t deferred_count;
    uint64_t report_count;
    struct log_line *logs;
    bool any_thread; // may serve it, by its latest request
    // While its thread sleeps, where to put the channel that it is to serve instead, and the
    // position of the next request. Whoever takes the first out owns the channel.
    struct channel *_Atomic *_Atomic vacancy;
    _Atomic uint64_t position;
};

static struct wait_policy follow_wait;
static struct channel *_Atomic channels[GATEWAY_CHANNEL + 1];
static struct wait_policy idle_wait;
static _Atomic uint64_t channel_numbers; // one more than the highest
static bool has_one_core;

static _Thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
static _Thread_local struct channel *own_channel;

// A wake-up costs as much as twenty launches. So a thread that is polling takes over a sleeper's
// channel when a request comes there, and leaves it its own.
static bool trade_with_sleeper(void)
{
    for (uint64_t i = 0; own_channel->any_thread && i < channel_numbers; i++) {
        struct channel *channel = channels[i];
        if (!channel || !channel->vacancy ||
            counter_read(&channel->end.memory->request_counters.written) <= channel->position)
            continue;
        struct channel *_Atomic *vacancy = atomic_exchange(&channel->vacancy, NULL);
        if (vacancy && ring_has_bytes(&channel->end.in)) {
            struct channel *left = own_channel;
            own_channel = channel;
            *vacancy = left;
            return true;
        }
        if (vacancy)
            channel->vacancy = vacancy;
    }
    return false;
}

static void sleep_or_be_replaced(struct channel *channel)
{
    struct channel *_Atomic replacement = NULL;
    struct futex_counter *written = &channel->end.memory->request_counters.written;
    uint64_t position = channel->end.in.position;
    channel->position = position;
    bool open_to_trade = channel->any_thread;
    if (open_to_trade)
        channel->vacancy = &replacement;
    while (!counter_sleep(written, position + 1, NEVER))
        ;
    struct channel *_Atomic *offered = &replacement;
    while (open_to_trade && !replacement &&
           !atomic_compare_exchange_strong(&channel->vacancy, &offered, NULL)) {
        offered = &replacement;
        sched_yield();
    }
    own_channel = replacement ? replacement : channel;
}

// Returns a channel that has a request.
static struct channel *await_request(void)
{
    for (struct channel *channel; !ring_poll(&(channel = own_channel)->end.in, &idle_wait);)
        if (channel == own_channel)
            sleep_or_be_replaced(channel);
    return own_channel;
}

void channels_start(void)
{
    follow_wait.spin_ns = channel_wait.spin_ns = spinning_pays() ? IDLE_SPIN_NS : 0;
    idle_wait = channel_wait;
    idle_wait.called_away = trade_with_sleeper;
    has_one_core = usable_cores() == 1;
}

static _Noreturn void abandon_client(const char *cause)
{
    log_error("a worker is ending: %s", cause);
    _exit(EXIT_FAILURE);
}

static void follow(const uint64_t *sequences, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        struct channel *other;
        while (
            !(other = channels[sequence_channel(sequences[i])])) // its file is still on the socket
            usleep(CHANNEL_ARRIVAL_POLL_US);
        counter_await(&other->end.memory->taken, sequence_number(sequences[i]), &follow_wait, NULL);
    }
}

// Gives this thread the state of the one that made the call.
static CUresult impersonate(const struct request_header *header)
{
    driver_select(header->flags & REQUEST_PER_THREAD);
    if (header->capture_mode != capture_mode) {
        CUstreamCaptureMode mode = capture_mode = header->capture_mode;
        driver->cuThreadExchangeStreamCaptureMode(&mode);
    }
    return context_enter((CUcontext)header->context);
}

// A call that fails in a capture costs the program only that capture, as it does natively. Asking
// whether a capturing stream has finished is forbidden, and so spoils it.
static bool spoil_capture(const struct request_header *header)
{
    CUstream stream;
    memcpy(&stream, (const char *)header + header->size - sizeof stream, sizeof stream);
    driver_is_quiet = true;
    CUresult result = driver->cuStreamQuery(stream);
    driver_is_quiet = false;
    return error_is_about_capture(result);
}

static void explain_refusal(enum call_number call)
{
    static atomic_bool explained[CALL_LIMIT];
    if (serving.driver_lacks_function && !atomic_exchange(&explained[call], true))
        log_warn("%s needs a function that this machine's NVIDIA driver lacks; upgrade the driver",
                 call_traits[call].name);
}

static CUresult run(const struct request_header *header, struct request *request)
{
    if (header->call >= CALL_LIMIT || !handlers[header->call])
        return CUDA_ERROR_NOT_SUPPORTED;
    CUresult result = atomic_load_explicit(&status->poison, memory_order_relaxed);
    if (!result)
        result = impersonate(header);
    if (result)
        return result;
    serving.is_deferred = header->flags & REQUEST_DEFERRED;
    bool mirrors = variables_exist() && call_traits[header->call].effect != EFFECT_QUERY;
    if (mirrors)
        variables_push();
    serving.driver_lacks_function = false;
    serving.correlation = header->correlation;
    result = handlers[header->call](request);
    serving.correlation = 0;
    if (result == CUDA_ERROR_NOT_SUPPORTED)
        explain_refusal(header->call);
    if (mirrors && !(header->flags & REQUEST_DEFERRED))
        variables_pull();
    return result && header->flags & REQUEST_CAPTURED && spoil_capture(header) ? CUDA_SUCCESS
                                                                               : result;
}

static void answer(struct channel *channel, CUresult result)
{
    struct message *reply = &channel->request.reply;
    if (reply->failed) {
        message_release(reply);
        message_extend(reply, sizeof(struct reply_header));
        result = CUDA_ERROR_OUT_OF_MEMORY;
    }
    ((struct reply_header *)reply->bytes)->result = result;
    channel_send(&channel->end, reply);
}

// Each look at the ring takes its cache lines from a client that may be in the middle of a burst.
static void let_burst_gather(struct channel *channel)
{
    if (!channel_wait.spin_ns || ring_has_bytes(&channel->end.in))
        return;
    for (int64_t until = clock_ns() + BURST_PAUSE_NS; clock_ns() < until;)
        __builtin_ia32_pause();
}

static void serve_next(struct channel *channel)
{
    struct request *request = &channel->request;
    if (!channel_receive(&channel->end, &channel->message, sizeof(struct request_header)))
        abandon_client("a message has an impossible size, or there is no memory for it");
    const struct request_header *header = (const void *)channel->message.bytes;
    channel->any_thread = header->flags & REQUEST_ANY_THREAD;
    request->is_copy = header->call == CALL_cvCopy || header->call == CALL_cvCopyBox;
    request->in = reader_of(&channel->message, sizeof *header);
    bool is_captured = header->flags & REQUEST_CAPTURED;
    uint64_t words = (header->size - sizeof *header) / sizeof(uint64_t);
    if (header->follow_count > words || words - header->follow_count < is_captured)
        abandon_client("a message is too short for its contents");
    request->in.end -= ((size_t)header->follow_count + is_captured) * sizeof(uint64_t);
    follow((const uint64_t *)request->in.end, header->follow_count);

    message_extend(&request->reply, sizeof(struct reply_header));
    bool deferred = header->flags & REQUEST_DEFERRED;
    serving.logs = deferred || channel == channels[GATEWAY_CHANNEL] ? NULL : &channel->logs;
    CUresult result = suspension_gate(header, request, run);
    if (result)
        status_note_failure(header->call, result, deferred);
    if (channel->logs && header->call != CALL_cvTakeLog &&
        (!result || result == CUDA_ERROR_NOT_READY || status->poison))
        logs_relay(&channel->logs); // the client will not ask for them
    if (deferred) {
        counter_raise(&channel->end.memory->taken, ++channel->deferred_count);
    } else {
        if (header->call < CALL_LIMIT && call_traits[header->call].effect != EFFECT_QUERY)
            atomic_store_explicit(&channel->end.memory->reports, ++channel->report_count,
                                  memory_order_release);
        answer(channel, result);
    }
    request_reset(request);
    message_release(&channel->message);
    if (deferred)
        let_burst_gather(channel);
}

static void *serve_channel(void *channel)
{
    // On a shared core, waking this thread must not preempt the client after every launch.
    if (has_one_core)
        sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0});
    else
        thread_wake_promptly();
    own_channel = channel;
    do {
        serving.ends_thread = false;
        while (!serving.ends_thread)
            serve_next(await_request());
    } while (!thread_start("culvert-channel", serve_channel, own_channel));
    return NULL;
}

bool channel_add(uint64_t number, int file)
{
    if (number > GATEWAY_CHANNEL || channels[number])
        return false;
    struct channel *channel = aligned_alloc(alignof(struct channel), sizeof *channel);
    if (!channel || !channel_open(&channel->end, file, CHANNEL_ANSWERS, &channel_wait)) {
        free(channel);
        return false;
    }
    request_init(&channel->request);
    message_init(&channel->message);
    channel->deferred_count = channel->report_count = 0;
    channel->logs = NULL;
    channel->any_thread = false;
    channel->vacancy = NULL;
    channels[number] = channel;
    if (number != GATEWAY_CHANNEL)
        channel_numbers = max_u64(channel_numbers, number + 1);
    return thread_start("culvert-channel", serve_channel, channel);
}
