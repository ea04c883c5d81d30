#include "worker/policy/suspend/suspend.h"

#include <dlfcn.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "os/thread.h"
#include "protocol/account.h"
#include "sandbox/sandbox.h"
#include "worker/core/status.h"
#include "worker/policy/suspend/blockers.h"
#include "worker/policy/suspend/gate.h"
#include "worker/policy/suspend/releases.h"
#include "worker/policy/suspend/room.h"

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
static uint32_t serial; // of the latest order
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
        process.file = sandbox_path_to(place.dli_fname);
    return process.file;
}

static bool keeps_waiting(const struct attempt *attempt)
{
    usleep(DRAIN_POLL_US);
    return clock_ns() < attempt->deadline && !(attempt->gives_way && gate_has_waiters());
}

// An event of the whole context also covers streams that were destroyed or belong to other threads.
static enum blocker drain(CUcontext context, struct attempt *attempt)
{
    const struct driver *cuda = native_driver;
    CUevent event;
    CUdevice device = 0;
    if (cuda->cuCtxPushCurrent_v2(context))
        return BLOCKER_FAULT;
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
        return BLOCKER_WORK;
    return result ? BLOCKER_FAULT : BLOCKER_NONE;
}

static enum blocker drain_all(struct attempt *attempt)
{
    uint64_t *contexts = objects_list(HANDLE_CUcontext);
    enum blocker blocker = contexts ? BLOCKER_NONE : BLOCKER_HOST_MEMORY;
    for (size_t i = 0; !blocker && contexts[i]; i++) {
        const struct object *context = object_lock(HANDLE(HANDLE_CUcontext, contexts[i]));
        bool is_live = context && context->is_live_context;
        objects_unlock();
        blocker = is_live ? drain((CUcontext)contexts[i], attempt) : BLOCKER_NONE;
    }
    free(contexts);
    return blocker || attempt->devices ? blocker : BLOCKER_NO_CONTEXT;
}

// Needs the gate closed.
static enum blocker judge(struct attempt *attempt)
{
    while (!gate_is_clear())
        if (attempt->gives_way || !keeps_waiting(attempt))
            return BLOCKER_CALL;
    enum blocker blocker = blocker_now();
    if (!blocker)
        blocker = drain_all(attempt);
    if (blocker)
        return blocker;
    uint64_t bytes;
    if (!room_measure(process.file, attempt->devices, &bytes))
        return BLOCKER_NO_NVML;
    if (bytes > shared->host_room)
        return BLOCKER_HOST_MEMORY;
    return attempt->gives_way && gate_has_waiters() ? BLOCKER_CALL : BLOCKER_NONE;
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

static enum blocker checkpoint(void)
{
    releases_prepare();
    CUresult result = process.lock(getpid(), &(CUcheckpointLockArgs){.timeoutMs = LOCK_TIMEOUT_MS});
    if (result == CUDA_ERROR_NOT_READY)
        return BLOCKER_WORK;
    if (!result && (result = process.checkpoint(getpid(), &(CUcheckpointCheckpointArgs){0}))) {
        CUprocessState state = CU_PROCESS_STATE_FAILED;
        process.state(getpid(), &state);
        if (state != CU_PROCESS_STATE_LOCKED)
            give_up("a checkpoint", result);
        unlock();
    }
    if (result)
        log_warn("the driver refused to suspend worker %d, with error %d", getpid(), result);
    return result ? BLOCKER_DRIVER_REFUSED : BLOCKER_NONE;
}

static enum blocker suspend(enum suspension_order order, const char *driver_path)
{
    static bool refused; // then the next try might be the final one
    if (!process.file && !find_calls(driver_path))
        return BLOCKER_OLD_DRIVER;
    enum blocker blocker = refused ? BLOCKER_DRIVER_REFUSED : blocker_now();
    if (blocker)
        return blocker;
    struct attempt attempt = {.gives_way = order == ORDER_SUSPEND_IF_IDLE};
    attempt.deadline = clock_ns() + (attempt.gives_way ? IDLE_DRAIN_NS : DRAIN_NS);
    shared->state = STATE_SUSPENDING;
    gate_close();
    blocker = judge(&attempt);
    if (!blocker)
        blocker = checkpoint();
    if (blocker) {
        refused = blocker == BLOCKER_DRIVER_REFUSED;
        shared->state = STATE_RUNNING;
        gate_open();
        return blocker;
    }
    shared->saved_bytes = room_settle();
    suspended = true;
    stay_until = order == ORDER_SUSPEND && gate_has_waiters() ? clock_ns() + BUSY_STAY_NS : 0;
    gate_postpone(true);
    return BLOCKER_NONE;
}

static void answer(enum blocker refusal)
{
    shared->refusal = refusal;
    shared->answered_at = clock_ns();
    shared->answered = serial;
}

static void obey(enum suspension_order order, const char *driver_path)
{
    enum blocker refusal = BLOCKER_NONE;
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
    status->waits_for_room = true;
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
    status->waits_for_room = false;
    shared->saved_bytes = 0;
    shared->last_call = clock_ns();
    shared->state = STATE_RUNNING;
    gate_open();
    if (told_to_resume)
        answer(BLOCKER_NONE);
    told_to_resume = false;
}

// Returns how long it has nothing to do, unless the wakeup rings.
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
        uint32_t wakeup = shared->wakeup;
        if (shared->serial != serial) {
            serial = shared->serial;
            obey(shared->order, driver_path);
        }
        int64_t rest = resume_if_wanted();
        struct timespec limit = {rest / NS_PER_S, rest % NS_PER_S};
        syscall(SYS_futex, &shared->wakeup, FUTEX_WAIT, wakeup, rest == NEVER ? NULL : &limit, NULL,
                0);
    }
}

void suspension_start(const char *driver_path, call_handler *const *served)
{
    release_handlers = served;
    shared = &own_account->suspension;
    shared->last_call = clock_ns();
    if (!thread_start("culvert-suspend", take_orders, (void *)driver_path))
        log_warn("a worker cannot start a thread, so it cannot be suspended; check `ulimit -u`");
}
