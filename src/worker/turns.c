#include "worker/turns.h"

#include <pthread.h>

#include "base/log.h"
#include "base/thread.h"

#define POLL_NS (100 * NS_PER_US)
#define SLOWEST_POLL_NS (5 * NS_PER_MS)
#define POLLS_PER_WAIT 256         // so the end of long work is seen late by this part at most
#define QUIET_NS (50 * NS_PER_US)  // after a launch, until its batch is closed early
#define GRACE_NS (500 * NS_PER_US) // a tenant that waits for each launch keeps its turn this long
#define PULSE_NS (20 * NS_PER_MS)
#define PACE_RETRY_NS NS_PER_MS
#define MANAGER_SILENCE_NS NS_PER_S // then it counts as gone

_Thread_local struct workload *turns_current;

// Guards all below, the workloads, and the worker's side of the account. It is never held over a
// call of the client's, which may wait for another thread's.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned pauses;
static atomic_int captures;
static bool has_watcher;
static int64_t watcher_wakes = NEVER;
static uint32_t manager_pulse;
static int64_t manager_last_seen;

static struct account_turns *shared(void)
{
    return &own_account->turns;
}

static enum gate gate_of(const struct workload *workload)
{
    bool ruled = shared()->ruled && has_watcher && workload->context;
    return ruled ? shared()->gpus[workload->gpu].gate : GATE_FREE;
}

// A suspension waits for all work to end, and then the driver is out of bounds.
static bool is_suspended(void)
{
    return own_account->suspension.state != STATE_RUNNING;
}

static void sleep_unlocked(uint64_t seen, int64_t longest_ns)
{
    pthread_mutex_unlock(&lock);
    beacon_sleep(&shared()->orders, seen + 1, longest_ns);
    pthread_mutex_lock(&lock);
}

static uint32_t demand_of(const struct workload *workload, int64_t now)
{
    enum gate gate = gate_of(workload);
    if (gate == GATE_FREE)
        return 0;
    bool busy = workload->watched && !is_suspended() &&
                (!workload_is_drained(workload) ||
                 (gate == GATE_OPEN && now - workload->last_activity < GRACE_NS));
    return (workload->held ? DEMAND_WAITS : 0) | (busy ? DEMAND_BUSY : 0);
}

// Returns the demands on all GPUs together.
static uint32_t report(int64_t now)
{
    uint32_t all = 0;
    bool changed = false;
    for (unsigned gpu = 0; gpu < shared()->gpu_count; gpu++) {
        uint32_t demand = 0;
        for (const struct workload *each = workloads; each; each = each->next)
            demand |= each->gpu == gpu ? demand_of(each, now) : 0;
        if (shared()->gpus[gpu].demand != demand) {
            shared()->gpus[gpu].demand = demand;
            changed = true;
        }
        all |= demand;
    }
    if (changed) {
        shared()->worker_pulse++;
        turns_stir(&shared()->reports);
    }
    return all;
}

static void start_watching(struct workload *workload, int64_t now)
{
    if (workload->watched)
        return;
    workload->watched = true;
    workload->pace.has_unknown_work = workload->unmarked;
    workload->pace.since = now;
    if (workload->unmarked && !captures)
        workload_mark(workload, now);
}

// Returns whether a launch that is held may now go.
static bool tend(struct workload *workload, int64_t now)
{
    enum gate gate = gate_of(workload);
    if (gate == GATE_FREE) {
        workload_unwatch(workload);
        return false;
    }
    start_watching(workload, now);
    bool closes = workload->unmarked && !captures &&
                  (gate == GATE_CLOSED || now - workload->last_activity >= QUIET_NS);
    if (closes)
        workload_mark(workload, now);
    return workload_poll(workload, now) && gate == GATE_OPEN;
}

static void check_manager(bool is_needed, int64_t now)
{
    uint32_t pulse = shared()->manager_pulse;
    if (pulse != manager_pulse || !is_needed)
        manager_last_seen = now;
    manager_pulse = pulse;
    if (now - manager_last_seen >= MANAGER_SILENCE_NS) {
        shared()->heard = shared()->ruled = false;
        turns_stir(&shared()->orders);
        turns_stir(&shared()->reports); // if it is only slow, it rules again
    }
}

static int64_t poll_interval(int64_t now)
{
    uint64_t interval = SLOWEST_POLL_NS;
    for (const struct workload *each = workloads; each; each = each->next)
        if (demand_of(each, now) & DEMAND_BUSY)
            interval = smaller(interval, (now - each->last_activity) / POLLS_PER_WAIT);
    return (int64_t)larger(interval, POLL_NS);
}

static void *watch_work(void *unused)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    thread_wake_promptly();
    pthread_mutex_lock(&lock);
    for (bool is_relaxed = false, was_needed = false;;) {
        uint64_t seen = beacon_read(&shared()->orders);
        int64_t now = clock_ns();
        bool progress = false;
        for (struct workload *each = workloads; each && !pauses && !is_suspended();
             each = each->next) {
            if (!is_relaxed && !workload_is_drained(each))
                is_relaxed = !beneath_turns[0].cuThreadExchangeStreamCaptureMode(&mode);
            progress |= tend(each, now);
        }
        uint32_t demand = report(now);
        shared()->worker_pulse++;
        check_manager(demand && was_needed, now);
        was_needed = demand;
        if (progress) {
            turns_stir(&shared()->orders);
            seen++;
        }
        int64_t rest = demand & DEMAND_BUSY ? poll_interval(now) : demand ? PULSE_NS : NEVER;
        watcher_wakes = rest == NEVER ? NEVER : now + rest;
        sleep_unlocked(seen, rest);
    }
    return unused;
}

static void start_watcher(void)
{
    static bool was_tried;
    if (was_tried)
        return;
    was_tried = true;
    has_watcher = thread_start("culvert-turns", watch_work, NULL);
    if (!has_watcher)
        log_warn("a worker runs without taking turns: it cannot start a thread; raise `ulimit -u`");
}

static void wake_watcher_by(int64_t time)
{
    if (watcher_wakes > time) {
        watcher_wakes = 0;
        turns_stir(&shared()->orders);
    }
}

// Returns the GPU's place in the account. Any past the limit share the last.
static unsigned announce(const CUuuid *uuid)
{
    unsigned count = shared()->gpu_count;
    for (unsigned gpu = 0; gpu < count; gpu++)
        if (memcmp(shared()->gpus[gpu].uuid, uuid, sizeof *uuid) == 0)
            return gpu;
    if (count == TURNS_GPU_LIMIT)
        return count - 1;
    start_watcher();
    memcpy(shared()->gpus[count].uuid, uuid, sizeof *uuid);
    shared()->gpu_count++;
    if (shared()->heard)
        shared()->ruled = true;
    turns_stir(&shared()->reports);
    return count;
}

static struct workload *workload_of(CUcontext context)
{
    struct workload *workload = context ? workload_find(context) : NULL;
    CUuuid uuid;
    if (context && !workload && (workload = workload_add(context, &uuid)))
        workload->gpu = announce(&uuid);
    return workload;
}

// Returns false if the launch needs no watching after all.
static bool await_turn(struct workload *workload, struct pace_launch *launch)
{
    for (bool is_held = false;;) {
        uint64_t seen = beacon_read(&shared()->orders);
        enum gate gate = gate_of(workload);
        workload->held -= is_held;
        if (gate == GATE_FREE || (gate == GATE_OPEN && pauses))
            return false;
        int64_t now = clock_ns();
        if (gate == GATE_OPEN) {
            start_watching(workload, now);
            if (pace_admit(&workload->pace, launch, now)) {
                workload->entering++;
                workload->last_activity = now;
                if (is_held || !(shared()->gpus[workload->gpu].demand & DEMAND_BUSY))
                    report(now);
                wake_watcher_by(now + GRACE_NS);
                return true;
            }
        }
        is_held = gate != GATE_OPEN;
        workload->held += is_held;
        report(now);
        wake_watcher_by(now + PULSE_NS);
        sleep_unlocked(seen, is_held ? NEVER : PACE_RETRY_NS);
    }
}

static bool is_captured(CUstream stream)
{
    CUstreamCaptureStatus status;
    return captures && (beneath_turns[driver_is_per_thread].cuStreamIsCapturing(stream, &status) ||
                        status != CU_STREAM_CAPTURE_STATUS_NONE);
}

struct admission turns_enter(CUstream stream, uint64_t kind)
{
    const struct driver *cuda = &beneath_turns[driver_is_per_thread];
    struct admission admission = {.launch.kind = kind};
    CUcontext current = NULL;
    CUcontext context;
    if (is_captured(stream))
        return admission;
    cuda->cuCtxGetCurrent(&current);
    if (!stream || cuda->cuStreamGetCtx(stream, &context))
        context = current;

    pthread_mutex_lock(&lock);
    struct workload *workload = workload_of(context);
    if (workload && await_turn(workload, &admission.launch))
        admission.workload = workload;
    else if (workload && workload->context)
        workload->unmarked = true;
    if (context == current)
        turns_current = workload;
    pthread_mutex_unlock(&lock);
    return admission;
}

void turns_leave(const struct admission *admission)
{
    struct workload *workload = admission->workload;
    if (!workload)
        return;
    pthread_mutex_lock(&lock);
    workload->entering--;
    workload->unmarked = workload->context != NULL;
    bool due = pace_add(&workload->pace, admission->launch);
    if (!workload->watched)
        pace_forget(&workload->pace);
    else if (due && !captures)
        workload_mark(workload, clock_ns());
    pthread_mutex_unlock(&lock);
}

void turns_count_captures(int change)
{
    pthread_mutex_lock(&lock);
    for (struct workload *each = workloads; each && !captures; each = each->next)
        if (each->watched && each->unmarked)
            workload_mark(each, clock_ns());
    captures += change;
    pthread_mutex_unlock(&lock);
}

void turns_pause(void)
{
    pthread_mutex_lock(&lock);
    pauses++;
    for (struct workload *each = workloads; each; each = each->next)
        workload_unwatch(each);
    pthread_mutex_unlock(&lock);
}

void turns_resume(void)
{
    pthread_mutex_lock(&lock);
    pauses--;
    pthread_mutex_unlock(&lock);
    turns_stir(&shared()->orders);
}

void turns_forget(CUcontext context, CUdevice device)
{
    pthread_mutex_lock(&lock);
    for (struct workload *each = workloads; each; each = each->next) {
        if (context ? each->context == context : each->device == device) {
            each->context = NULL;
            each->unmarked = false;
        }
    }
    pthread_mutex_unlock(&lock);
}
