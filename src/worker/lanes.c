#include "worker/lanes.h"

#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/cores.h"
#include "base/log.h"
#include "base/thread.h"
#include "worker/contexts.h"
#include "worker/driver.h"
#include "worker/quota.h"
#include "worker/status.h"
#include "worker/suspension.h"
#include "worker/variables.h"

// Launches come some 30 µs apart and a wake-up costs half that.
#define IDLE_SPIN_NS NS_PER_MS
#define BURST_PAUSE_NS 600
#define LANE_ARRIVAL_POLL_US 50

struct lane {
    struct request request;
    struct message message;
    struct lane_end end;
    uint64_t deferred_count;
    uint64_t report_count;
    bool any_thread; // may serve it, by its latest request
    // While its thread sleeps, where to put the lane that it is to serve instead, and the position
    // of the next request. Whoever takes the first out owns the lane.
    struct lane *_Atomic *_Atomic vacancy;
    _Atomic uint64_t position;
};

struct patience lane_patience = {.gives_way = true};
static struct patience follow_patience;
static struct lane *_Atomic lanes[LANE_LIMIT];
static struct patience idle_patience;
static _Atomic uint64_t lane_numbers; // one more than the highest
static bool has_one_core;

static _Thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
static _Thread_local bool retiring;
static _Thread_local struct lane *own_lane;

// A wake-up costs as much as twenty launches. So a thread that is polling takes over a sleeper's
// lane when a request comes there, and leaves it its own.
static bool trade_with_sleeper(void)
{
    for (uint64_t i = 0; own_lane->any_thread && i < lane_numbers; i++) {
        struct lane *lane = lanes[i];
        if (!lane || !lane->vacancy ||
            beacon_read(&lane->end.memory->request_counters.written) <= lane->position)
            continue;
        struct lane *_Atomic *vacancy = atomic_exchange(&lane->vacancy, NULL);
        if (vacancy && ring_has_bytes(&lane->end.in)) {
            struct lane *left = own_lane;
            own_lane = lane;
            *vacancy = left;
            return true;
        }
        if (vacancy)
            lane->vacancy = vacancy;
    }
    return false;
}

static void sleep_or_be_replaced(struct lane *lane)
{
    struct lane *_Atomic replacement = NULL;
    struct beacon *written = &lane->end.memory->request_counters.written;
    uint64_t position = lane->end.in.position;
    lane->position = position;
    bool open_to_trade = lane->any_thread;
    if (open_to_trade)
        lane->vacancy = &replacement;
    while (!beacon_sleep(written, position + 1, NEVER))
        ;
    struct lane *_Atomic *offered = &replacement;
    while (open_to_trade && !replacement &&
           !atomic_compare_exchange_strong(&lane->vacancy, &offered, NULL)) {
        offered = &replacement;
        sched_yield();
    }
    own_lane = replacement ? replacement : lane;
}

// Returns a lane that has a request.
static struct lane *await_request(void)
{
    for (struct lane *lane; !ring_poll(&(lane = own_lane)->end.in, &idle_patience);)
        if (lane == own_lane)
            sleep_or_be_replaced(lane);
    return own_lane;
}

void lanes_start(void)
{
    follow_patience.spin_ns = lane_patience.spin_ns = spinning_pays() ? IDLE_SPIN_NS : 0;
    idle_patience = lane_patience;
    idle_patience.called_away = trade_with_sleeper;
    has_one_core = usable_cores() == 1;
}

static _Noreturn void abandon_client(const char *cause)
{
    log_error("a worker is ending: %s", cause);
    _exit(EXIT_FAILURE);
}

static void follow(const uint64_t *marks, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        struct lane *other;
        while (!(other = lanes[mark_lane(marks[i])])) // its file is still on the socket
            usleep(LANE_ARRIVAL_POLL_US);
        beacon_await(&other->end.memory->taken, mark_number(marks[i]), &follow_patience, NULL);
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

static CUresult run(const struct request_header *header, struct request *request)
{
    if (header->call >= CALL_LIMIT || !handlers[header->call])
        return CUDA_ERROR_NOT_SUPPORTED;
    CUresult result = atomic_load_explicit(&status->poison, memory_order_relaxed);
    if (!result)
        result = impersonate(header);
    if (result)
        return result;
    quota_call_is_deferred = header->flags & REQUEST_DEFERRED;
    bool mirrors = variables_exist() && call_traits[header->call].effect != EFFECT_QUERY;
    if (mirrors)
        variables_push();
    result = handlers[header->call](request);
    if (mirrors && !(header->flags & REQUEST_DEFERRED))
        variables_pull();
    return result;
}

static void answer(struct lane *lane, CUresult result)
{
    struct message *reply = &lane->request.reply;
    if (reply->failed) {
        message_release(reply);
        message_extend(reply, sizeof(struct reply_header));
        result = CUDA_ERROR_OUT_OF_MEMORY;
    }
    ((struct reply_header *)reply->bytes)->result = result;
    lane_send(&lane->end, reply);
}

// Each look at the ring takes its cache lines from a client that may be in the middle of a burst.
static void let_burst_gather(struct lane *lane)
{
    if (!lane_patience.spin_ns || ring_has_bytes(&lane->end.in))
        return;
    for (int64_t until = clock_ns() + BURST_PAUSE_NS; clock_ns() < until;)
        __builtin_ia32_pause();
}

static void serve_next(struct lane *lane)
{
    struct request *request = &lane->request;
    if (!lane_receive(&lane->end, &lane->message, sizeof(struct request_header)))
        abandon_client("a message has an impossible size, or there is no memory for it");
    const struct request_header *header = (const void *)lane->message.bytes;
    lane->any_thread = header->flags & REQUEST_ANY_THREAD;
    request->is_copy = header->call == CALL_cvCopy || header->call == CALL_cvCopyBox;
    request->in = reader_of(&lane->message, sizeof *header);
    if (header->follow_count > (header->size - sizeof *header) / sizeof(uint64_t))
        abandon_client("a message is too short for its contents");
    request->in.end -= header->follow_count * sizeof(uint64_t);
    follow((const uint64_t *)request->in.end, header->follow_count);

    message_extend(&request->reply, sizeof(struct reply_header));
    CUresult result = suspension_gate(header, request, run);
    bool deferred = header->flags & REQUEST_DEFERRED;
    if (result)
        status_note_failure(header->call, result, deferred);
    if (deferred) {
        beacon_raise(&lane->end.memory->taken, ++lane->deferred_count);
    } else {
        if (header->call < CALL_LIMIT && call_traits[header->call].effect != EFFECT_QUERY)
            atomic_store_explicit(&lane->end.memory->reports, ++lane->report_count,
                                  memory_order_release);
        answer(lane, result);
    }
    request_reset(request);
    message_release(&lane->message);
    if (deferred)
        let_burst_gather(lane);
}

static void *serve_lane(void *lane)
{
    // On a shared core, waking this thread must not preempt the client after every launch.
    if (has_one_core)
        sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0});
    else
        thread_wake_promptly();
    own_lane = lane;
    do {
        retiring = false;
        while (!retiring)
            serve_next(await_request());
    } while (!thread_start("culvert-lane", serve_lane, own_lane));
    return NULL;
}

CUresult worker_cvRenewLane(void)
{
    retiring = true;
    return CUDA_SUCCESS;
}

bool lane_add(uint64_t number, int file)
{
    if (number >= LANE_LIMIT || lanes[number])
        return false;
    struct lane *lane = aligned_alloc(alignof(struct lane), sizeof *lane);
    if (!lane || !lane_open(&lane->end, file, LANE_ANSWERS, &lane_patience)) {
        free(lane);
        return false;
    }
    request_init(&lane->request);
    message_init(&lane->message);
    lane->deferred_count = lane->report_count = 0;
    lane->any_thread = false;
    lane->vacancy = NULL;
    lanes[number] = lane;
    lane_numbers = larger(lane_numbers, number + 1);
    return thread_start("culvert-lane", serve_lane, lane);
}
