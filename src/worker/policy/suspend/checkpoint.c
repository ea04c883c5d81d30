#include "worker/policy/suspend/checkpoint.h"

#include <dlfcn.h>
#include <stdlib.h>

#include "base/log.h"
#include "worker/policy/suspend/releases.h"

#define LOCK_TIMEOUT_MS 2000

static struct {
    __typeof__(cuCheckpointProcessGetState) *state;
    __typeof__(cuCheckpointProcessLock) *lock;
    __typeof__(cuCheckpointProcessCheckpoint) *checkpoint;
    __typeof__(cuCheckpointProcessRestore) *restore;
    __typeof__(cuCheckpointProcessUnlock) *unlock;
} process;

static bool was_refused; // then the next try might be the final one

enum blocker checkpoint_prepare(const char *driver_path)
{
    void *library = process.state ? NULL : dlopen(driver_path, RTLD_NOW | RTLD_NOLOAD);
    if (library) {
        process.state = dlsym(library, "cuCheckpointProcessGetState");
        process.lock = dlsym(library, "cuCheckpointProcessLock");
        process.checkpoint = dlsym(library, "cuCheckpointProcessCheckpoint");
        process.restore = dlsym(library, "cuCheckpointProcessRestore");
        process.unlock = dlsym(library, "cuCheckpointProcessUnlock");
    }
    if (!process.state || !process.lock || !process.checkpoint || !process.restore ||
        !process.unlock)
        return BLOCKER_OLD_DRIVER;
    return was_refused ? BLOCKER_DRIVER_REFUSED : BLOCKER_NONE;
}

static _Noreturn void give_up(const char *step, CUresult result)
{
    log_error("a worker is ending: the driver gave error %d at %s, and its GPU state is lost",
              result, step);
    _exit(EXIT_FAILURE);
}

static void expect_state(CUprocessState expected, const char *step, CUresult result)
{
    CUprocessState state = CU_PROCESS_STATE_FAILED;
    process.state(getpid(), &state);
    if (state != expected)
        give_up(step, result);
}

static void unlock(void)
{
    CUresult result = process.unlock(getpid(), &(CUcheckpointUnlockArgs){0});
    if (result)
        give_up("the end of a suspension", result);
}

enum blocker checkpoint_take(void)
{
    releases_prepare();
    CUresult result = process.lock(getpid(), &(CUcheckpointLockArgs){.timeoutMs = LOCK_TIMEOUT_MS});
    if (result == CUDA_ERROR_NOT_READY)
        return BLOCKER_WORK;
    if (!result && (result = process.checkpoint(getpid(), &(CUcheckpointCheckpointArgs){0}))) {
        expect_state(CU_PROCESS_STATE_LOCKED, "a checkpoint", result);
        unlock();
    }
    if ((was_refused = result))
        log_warn("the driver refused to suspend worker %d, with error %d", getpid(), result);
    return result ? BLOCKER_DRIVER_REFUSED : BLOCKER_NONE;
}

// After one that ran out of memory, driver 580 reports the same state but fails every further try.
bool checkpoint_restore(void)
{
    static bool has_failed;
    CUresult result = process.restore(getpid(), &(CUcheckpointRestoreArgs){0});
    if (has_failed && result && result != CUDA_ERROR_OUT_OF_MEMORY)
        give_up("a restore", result);
    if (!has_failed && result == CUDA_ERROR_OUT_OF_MEMORY)
        log_warn("another process took the room on the GPU while worker %d was resuming", getpid());
    if ((has_failed = result))
        expect_state(CU_PROCESS_STATE_CHECKPOINTED, "a restore", result);
    else
        unlock();
    return !result;
}
