#include "worker/suspension.h"

#include <dlfcn.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"
#include "confine/confine.h"
#include "wire/own_account.h"
#include "worker/status.h"
#include "worker/suspension_gate.h"
#include "worker/suspension_releases.h"
#include "worker/suspension_room.h"
#include "worker/suspension_ties.h"

#define DRAIN_NS (5 * NS_PER_S)
#define IDLE_DRAIN_NS (250 * NS_PER_MS) // on a contested GPU even an event takes a while
#define DRAIN_POLL_US 500
#define LOCK_TIMEOUT_MS 2000
#define BUSY_STAY_NS (3 * NS_PER_S) // or a busy client's next call would undo an order unseen
#define ROOM_POLL_NS (100 * NS_PER_MS)

static struct {
    __typeof__(cuCheckpointProcessGetState) *state;
    __typeof__(cuCheckpointProcessLock) *lock;
    __typeof__(cuCheckpointProcessCheckpoint) *checkpoint;
    __typeof__(cuCheckpointProcessRestore) *restore;
    __typeof__(cuCheckpointProcessUnlock) *unlock;
    const char *file;
} process;

// Only the suspension's thread uses these.
static struct account_suspension *shared;
static uint32_t ticket; // of the latest order
static bool suspended;
static bool told_to_resume;
static int64_t stay_until;

struct attempt {
    int64_t deadline;
    bool gives_way; // to any call
    uint32_t devices;
};

static bool find_calls(const char *driver_path)
{
    void *library = dlopen(driver_path, RTLD_NOW | RTLD_NOLOAD);
    Dl_info place;
    if (!library)
        return false;
    process.state = dlsym(library, "cuCheckpointProcessGetState");
    process.lock = dlsym(library, "cuCheckpointProcessLock");
    process.checkpoint = dlsym(library, "cuCheckpointProcessCheckpoint");
    process.restore = dlsym(library, "cuCheckpointProcessRestore");
    process.unlock = dlsym(library, "cuCheckpointProcessUnlock");
    if (process.state && process.lock && process.checkpoint && process.restore && process.unlock &&
        dladdr(process.lock, &place))
        process.file = confine_way_to(place.dli_fname);
    return process.file;
}

static bool keeps_waiting(const struct attempt *attempt)
{
    usleep(DRAIN_POLL_US);
    return clock_ns() < attempt->deadline && !(attempt->gives_way && gate_has_waiters());
}

// An event of the whole context also covers streams that were destroyed or belong to other threads.
static enum obstacle drain(CUcontext context, struct attempt *attempt)
{
    const struct driver *cuda = ties_driver();
    CUevent event;
    CUdevice device = 0;
    if (cuda->cuCtxPushCurrent_v2(context))
        return OBSTACLE_FAULT;
    cuda->cuCtxGetDevice(&device);
    attempt->devices |= 1U << device % SUSPENSION_GPU_LIMIT;
    CUresult result = cuda->cuEventCreate(&event, CU_EVENT_DISABLE_TIMING);
    if (!result) {
        result = cuda->cuCtxRecordEvent(context, event);
        if (!result)
            do
                result = cuda->cuEventQuery(event);
            while (result == CUDA_ERROR_NOT_READY && keeps_waiting(attempt));
        cuda->cuEventDestroy_v2(event);
    }
    cuda->cuCtxPopCurrent_v2(&context);
    if (result == CUDA_ERROR_NOT_READY)
        return OBSTACLE_WORK;
    return result ? OBSTACLE_FAULT : OBSTACLE_NONE;
}

static enum obstacle drain_all(struct attempt *attempt)
{
    size_t count;
    CUcontext *contexts = ties_contexts(&count);
    if (!contexts)
        return OBSTACLE_HOST_MEMORY;
    enum obstacle obstacle = count ? OBSTACLE_NONE : OBSTACLE_NO_CONTEXT;
    for (size_t i = 0; !obstacle && i < count; i++)
        obstacle = drain(contexts[i], attempt);
    free((void *)contexts);
    return obstacle;
}

// Needs the gate closed.
static enum obstacle judge(struct attempt *attempt)
{
    while (!gate_is_clear())
        if (attempt->gives_way || !keeps_waiting(attempt))
            return OBSTACLE_CALL;
    enum obstacle obstacle = ties_obstacle();
    if (!obstacle)
        obstacle = drain_all(attempt);
    if (obstacle)
        return obstacle;
    uint64_t bytes;
    if (!room_measure(process.file, attempt->devices, &bytes))
        return OBSTACLE_NO_NVML;
    if (bytes > shared->host_room)
        return OBSTACLE_HOST_MEMORY;
    return attempt->gives_way && gate_has_waiters() ? OBSTACLE_CALL : OBSTACLE_NONE;
}

static _Noreturn void give_up(const char *step, CUresult result)
{
    log_error("a worker is ending: the driver gave error %d at %s, and its GPU state is lost",
              result, step);
    _exit(EXIT_FAILURE);
}

static void unlock(void)
{
    CUresult result = process.unlock(getpid(), &(CUcheckpointUnlockArgs){0});
    if (result)
        give_up("the end of a suspension", result);
}

static enum obstacle checkpoint(void)
{
    releases_prepare();
    CUresult result = process.lock(getpid(), &(CUcheckpointLockArgs){.timeoutMs = LOCK_TIMEOUT_MS});
    if (result == CUDA_ERROR_NOT_READY)
        return OBSTACLE_WORK;
    if (!result && (result = process.checkpoint(getpid(), &(CUcheckpointCheckpointArgs){0}))) {
        CUprocessState state = CU_PROCESS_STATE_FAILED;
        process.state(getpid(), &state);
        if (state != CU_PROCESS_STATE_LOCKED)
            give_up("a checkpoint", result);
        unlock();
    }
    if (result)
        log_warn("the driver refused to suspend worker %d, with error %d", getpid(), result);
    return result ? OBSTACLE_DRIVER_REFUSED : OBSTACLE_NONE;
}

static enum obstacle suspend(enum suspension_order order, const char *driver_path)
{
    static bool refused; // then the next try might be the final one
    if (!process.file && !find_calls(driver_path))
        return OBSTACLE_OLD_DRIVER;
    enum obstacle obstacle = refused ? OBSTACLE_DRIVER_REFUSED : ties_obstacle();
    if (obstacle)
        return obstacle;
    struct attempt attempt = {.gives_way = order == ORDER_SUSPEND_IF_IDLE};
    attempt.deadline = clock_ns() + (attempt.gives_way ? IDLE_DRAIN_NS : DRAIN_NS);
    shared->state = STATE_SUSPENDING;
    gate_close();
    obstacle = judge(&attempt);
    if (!obstacle)
        obstacle = checkpoint();
    if (obstacle) {
        refused = obstacle == OBSTACLE_DRIVER_REFUSED;
        shared->state = STATE_RUNNING;
        gate_open();
        return obstacle;
    }
    shared->saved_bytes = room_settle();
    suspended = true;
    stay_until = order == ORDER_SUSPEND && gate_has_waiters() ? clock_ns() + BUSY_STAY_NS : 0;
    gate_postpone(true);
    return OBSTACLE_NONE;
}

static void answer(enum obstacle refusal)
{
    shared->refusal = refusal;
    shared->answered_at = clock_ns();
    shared->answered = ticket;
}

static void obey(enum suspension_order order, const char *driver_path)
{
    enum obstacle refusal = OBSTACLE_NONE;
    if (order != ORDER_RESUME && !suspended)
        refusal = suspend(order, driver_path);
    if (order != ORDER_SUSPEND_IF_IDLE) {
        told_to_resume = suspended && order == ORDER_RESUME;
        shared->held = suspended && order == ORDER_HOLD;
    }
    if (suspended && !told_to_resume)
        shared->state = STATE_SUSPENDED;
    if (!told_to_resume)
        answer(refusal);
}

static void wait_for_room(void)
{
    shared->state = STATE_WAITING_FOR_ROOM;
    status->has_output |= OUTPUT_WAITS_FOR_ROOM;
}

static void resume(void)
{
    gate_postpone(false);
    shared->state = STATE_RESUMING;
    CUresult result = process.restore(getpid(), &(CUcheckpointRestoreArgs){0});
    if (result)
        give_up("a restore", result);
    room_claimed();
    unlock();
    releases_catch_up();
    suspended = false;
    status->has_output &= ~OUTPUT_WAITS_FOR_ROOM;
    shared->saved_bytes = 0;
    shared->last_call = clock_ns();
    shared->state = STATE_RUNNING;
    gate_open();
    if (told_to_resume)
        answer(OBSTACLE_NONE);
    told_to_resume = false;
}

// Returns how long it has nothing to do, unless the bell rings.
static int64_t resume_if_wanted(void)
{
    if (!suspended || shared->held || !(told_to_resume || gate_has_waiters()))
        return NEVER;
    int64_t stay = stay_until - clock_ns();
    if (!told_to_resume && stay > 0)
        return stay;
    if (!room_claim()) {
        wait_for_room();
        return ROOM_POLL_NS;
    }
    resume();
    return NEVER;
}

static _Noreturn void *take_orders(void *driver_path)
{
    for (;;) {
        uint32_t bell = shared->bell;
        if (shared->ticket != ticket) {
            ticket = shared->ticket;
            obey(shared->order, driver_path);
        }
        int64_t rest = resume_if_wanted();
        struct timespec limit = {rest / NS_PER_S, rest % NS_PER_S};
        syscall(SYS_futex, &shared->bell, FUTEX_WAIT, bell, rest == NEVER ? NULL : &limit, NULL, 0);
    }
}

void suspension_start(const char *driver_path)
{
    shared = &own_account->suspension;
    shared->last_call = clock_ns();
    if (!thread_start("culvert-suspend", take_orders, (void *)driver_path))
        log_warn("a worker cannot start a thread, so it cannot be suspended; check `ulimit -u`");
}
