#include "worker/policy/timeslice/timeslice.h"

#include <pthread.h>

#include "base/log.h"
#include "os/thread.h"
#include "worker/core/address_space.h"
#include "worker/objects/lifetimes.h"

#define POLL_NS (100 * NS_PER_US)
#define SLOWEST_POLL_NS (5 * NS_PER_MS)
#define POLLS_PER_WAIT 256         // so the end of long work is seen late by this part at most
#define QUIET_NS (50 * NS_PER_US)  // after a launch, until its batch is closed early
#define GRACE_NS (500 * NS_PER_US) // a tenant that waits for each launch keeps its turn this long
#define PULSE_NS (20 * NS_PER_MS)
#define RECENT_NS (500 * NS_PER_MS)
#define LOAD_STEP 100 // a smaller change waits for the manager's next look
#define PACE_RETRY_NS NS_PER_MS
#define MANAGER_SILENCE_NS NS_PER_S // then it counts as gone

_Thread_local struct workload *timeslice_current;

// Guards all below, the workloads, and the worker's side of the account. It is never held over a
// call of the client's, which may wait for another thread's.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned pauses;
static atomic_int captures;
static bool has_watcher;
static int64_t watcher_wakes = NEVER;
static uint32_t manager_pulse;
static int64_t manager_last_seen;

static struct account_timeslice *shared(void)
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
    counter_sleep(&shared()->orders, seen + 1, longest_ns);
    pthread_mutex_lock(&lock);
}

static bool lets_through(enum gate gate)
{
    return gate == GATE_OPEN || gate == GATE_SHARED;
}

static bool has_work(const struct workload *workload)
{
    return workload->watched && !is_suspended() && !workload_is_drained(workload);
}

static uint32_t demand_of(const struct workload *workload, int64_t now)
{
    enum gate gate = gate_of(workload);
    if (gate == GATE_FREE)
        return 0;
    int64_t quiet = has_work(workload) ? 0 : now - workload->last_activity;
    bool busy = gate == GATE_OPEN ? quiet < GRACE_NS : gate == GATE_CLOSED && has_work(workload);
    return (workload->held ? DEMAND_WAITS : 0) | (busy ? DEMAND_BUSY : 0) |
           (quiet < RECENT_NS ? DEMAND_RECENT : 0);
}

// Returns whether the manager should hear of it at once.
static bool report_on(unsigned index, int64_t now)
{
    struct timeslice_gpu *gpu = &shared()->gpus[index];
    uint32_t demand = 0, contexts = 0, load = 0;
    for (struct workload *each = workloads; each; each = each->next) {
        if (each->gpu != index || !each->context)
            continue;
        load_note(&each->load,
                  has_work(each) ? LOAD_WORKING
                  : each->held   ? LOAD_HELD
                                 : LOAD_IDLE,
                  gpu->rivals, now);
        uint32_t own = demand_of(each, now);
        demand |= own;
        load += own ? (uint32_t)each->load.level : 0;
        contexts++;
    }
    bool is_news = gpu->demand != demand || gpu->contexts != contexts ||
                   (gpu->gate == GATE_SHARED && gpu->load / LOAD_STEP < load / LOAD_STEP);
    gpu->load = load;
    gpu->contexts = contexts;
    gpu->demand = demand;
    return is_news;
}

// Returns the demands on all GPUs together.
static uint32_t report(int64_t now)
{
    uint32_t all = 0;
    bool changed = false;
    for (unsigned gpu = 0; gpu < shared()->gpu_count; gpu++) {
        changed |= report_on(gpu, now);
        all |= shared()->gpus[gpu].demand;
    }
    if (changed) {
        shared()->worker_pulse++;
        counter_bump(&shared()->reports);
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
    return workload_poll(workload, now) && lets_through(gate);
}

static void check_manager(bool is_needed, int64_t now)
{
    uint32_t pulse = shared()->manager_pulse;
    if (pulse != manager_pulse || !is_needed)
        manager_last_seen = now;
    manager_pulse = pulse;
    if (now - manager_last_seen >= MANAGER_SILENCE_NS) {
        shared()->heard = shared()->ruled = false;
        counter_bump(&shared()->orders);
        counter_bump(&shared()->reports); // if it is only slow, it rules again
    }
}

static int64_t poll_interval(int64_t now)
{
    uint64_t interval = PULSE_NS;
    for (const struct workload *each = workloads; each; each = each->next)
        if (has_work(each) || demand_of(each, now) & DEMAND_BUSY)
            interval = min_u64(min_u64(interval, SLOWEST_POLL_NS),
                               (now - each->last_activity) / POLLS_PER_WAIT);
    return (int64_t)max_u64(interval, POLL_NS);
}

static void *watch_work(void *unused)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    thread_wake_promptly();
    pthread_mutex_lock(&lock);
    for (bool is_relaxed = false, was_needed = false;;) {
        uint64_t seen = counter_read(&shared()->orders);
        int64_t now = clock_ns();
        bool progress = false;
        for (struct workload *each = workloads; each && !pauses && !is_suspended();
             each = each->next) {
            if (!is_relaxed && !workload_is_drained(each))
                is_relaxed = !native_driver->cuThreadExchangeStreamCaptureMode(&mode);
            progress |= tend(each, now);
        }
        uint32_t demand = report(now);
        shared()->worker_pulse++;
        bool is_needed = demand & (DEMAND_WAITS | DEMAND_BUSY);
        check_manager(is_needed && was_needed, now);
        was_needed = is_needed;
        if (progress) {
            counter_bump(&shared()->orders);
            seen++;
        }
        int64_t rest = demand ? poll_interval(now) : NEVER;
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
        counter_bump(&shared()->orders);
    }
}

// Returns the GPU's place in the account. Any past the limit share the last.
static unsigned announce(const CUuuid *uuid)
{
    unsigned count = shared()->gpu_count;
    for (unsigned gpu = 0; gpu < count; gpu++)
        if (memcmp(shared()->gpus[gpu].uuid, uuid, sizeof *uuid) == 0)
            return gpu;
    if (count == TIMESLICE_GPU_LIMIT)
        return count - 1;
    start_watcher();
    memcpy(shared()->gpus[count].uuid, uuid, sizeof *uuid);
    shared()->gpu_count++;
    if (shared()->heard)
        shared()->ruled = true;
    counter_bump(&shared()->reports);
    return count;
}

static struct workload *workload_of(CUcontext context)
{
    struct workload *workload = context ? workload_find(context) : NULL;
    CUuuid uuid;
    if (context && !workload && (workload = workload_add(context, &uuid))) {
        workload->gpu = announce(&uuid);
        report(clock_ns());
    }
    return workload;
}

// Returns false if the launch needs no watching after all.
static bool await_turn(struct workload *workload, struct pace_launch *launch)
{
    for (bool is_held = false;;) {
        uint64_t seen = counter_read(&shared()->orders);
        enum gate gate = gate_of(workload);
        workload->held -= is_held;
        if (gate == GATE_FREE || (lets_through(gate) && pauses))
            return false;
        int64_t now = clock_ns();
        if (lets_through(gate)) {
            start_watching(workload, now);
            if (pace_admit(&workload->pace, launch, now)) {
                workload->entering++;
                workload->last_activity = now;
                if (is_held || workload->load.state != LOAD_WORKING)
                    report(now);
                wake_watcher_by(now + GRACE_NS);
                return true;
            }
        }
        is_held = !lets_through(gate);
        workload->held += is_held;
        report(now);
        wake_watcher_by(now + PULSE_NS);
        sleep_unlocked(seen, is_held ? NEVER : PACE_RETRY_NS);
    }
}

void timeslice_await(struct timeslice_call *call, CUstream stream, const void *thing, uint64_t size)
{
    call->launch = (struct pace_launch){
        .kind = hash_word(hash_word(0, (uintptr_t)thing), (uint64_t)__builtin_clzll(size | 1))};
    CUcontext current = NULL;
    CUcontext context;
    if (stream_is_capturing(stream))
        return;
    native_driver->cuCtxGetCurrent(&current);
    if (!stream || native_driver->cuStreamGetCtx(stream, &context))
        context = current;

    pthread_mutex_lock(&lock);
    struct workload *workload = workload_of(context);
    if (workload && await_turn(workload, &call->launch))
        call->workload = workload;
    else if (workload && workload->context)
        workload->unmarked = true;
    if (context == current)
        timeslice_current = workload;
    pthread_mutex_unlock(&lock);
}

static bool is_on_host(uint64_t address)
{
    return address_space_is_clients((struct span){address, 1});
}

CUresult timeslice_enter_copies(struct timeslice_call *call, CUstream stream, const CUdeviceptr *to,
                                const CUdeviceptr *from, const size_t *sizes, size_t count)
{
    uint64_t size = 0;
    for (size_t i = 0; to && from && sizes && i < count; i++)
        size += is_on_host(to[i]) || is_on_host(from[i]) ? 0 : sizes[i];
    call->workload = NULL;
    return size ? timeslice_enter(call, stream, NULL, size) : CUDA_SUCCESS;
}

CUresult timeslice_enter_box(struct timeslice_call *call, CUstream stream,
                             const CUDA_MEMCPY3D_PEER *box)
{
    call->workload = NULL;
    if (!box || is_on_host(rows_of(box, false).first) || is_on_host(rows_of(box, true).first))
        return CUDA_SUCCESS;
    return timeslice_enter(call, stream, NULL, box->WidthInBytes * box->Height * box->Depth);
}

void timeslice_note_work(const struct timeslice_call *call)
{
    struct workload *workload = call->workload;
    pthread_mutex_lock(&lock);
    workload->entering--;
    workload->unmarked = workload->context != NULL;
    bool due = pace_add(&workload->pace, call->launch);
    if (!workload->watched)
        pace_forget(&workload->pace);
    else if (due && !captures)
        workload_mark(workload, clock_ns());
    pthread_mutex_unlock(&lock);
}

static void count_captures(int change)
{
    pthread_mutex_lock(&lock);
    for (struct workload *each = workloads; each && !captures; each = each->next)
        if (each->watched && each->unmarked)
            workload_mark(each, clock_ns());
    captures += change;
    pthread_mutex_unlock(&lock);
}

CUresult timeslice_expect_capture(struct timeslice_call *call)
{
    (void)call;
    count_captures(1);
    return CUDA_SUCCESS;
}

CUresult timeslice_settle_capture(struct timeslice_call *call, CUresult result)
{
    (void)call;
    count_captures(result ? -1 : 0);
    return result;
}

CUresult timeslice_pause(struct timeslice_call *call)
{
    (void)call;
    pthread_mutex_lock(&lock);
    pauses++;
    for (struct workload *each = workloads; each; each = each->next)
        workload_unwatch(each);
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

CUresult timeslice_resume(struct timeslice_call *call, CUresult result)
{
    (void)call;
    pthread_mutex_lock(&lock);
    pauses--;
    pthread_mutex_unlock(&lock);
    counter_bump(&shared()->orders);
    return result;
}

// Green contexts end with the primary one, so all of the device's are forgotten until they launch.
static void note_end(const struct object *object)
{
    if (object->handle.kind == HANDLE_capture)
        count_captures(-1);
    if (object->handle.kind != HANDLE_CUcontext)
        return;
    pthread_mutex_lock(&lock);
    for (struct workload *each = workloads; each; each = each->next) {
        if (object->lasting ? each->device == object->device
                            : (uintptr_t)each->context == object->handle.value) {
            each->context = NULL;
            each->unmarked = false;
        }
    }
    pthread_mutex_unlock(&lock);
}

void timeslice_start(void)
{
    objects_subscribe(note_end);
}
