// A process can checkpoint only itself. Its memory stays in place, but leaves the devices' books.
#include "checkpoint.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "hardware.h"
#include "ledger.h"
#include "queue.h"

#define POLL_US 200
#define RESTORE_US 20000 // as on a GPU, a restore takes its memory some time after it begins

static CUprocessState state = CU_PROCESS_STATE_RUNNING;
static pthread_cond_t state_changed = PTHREAD_COND_INITIALIZER;
static uint64_t saved[SIM_DEVICE_LIMIT];
static bool restore_has_failed; // for good, although the state does not say so

void checkpoint_admit(const char *name)
{
    static const char exempt[] = "cuCheckpoint";
    if (state == CU_PROCESS_STATE_RUNNING || strncmp(name, exempt, strlen(exempt)) == 0)
        return;
    while (state == CU_PROCESS_STATE_LOCKED || state == CU_PROCESS_STATE_CHECKPOINTED)
        pthread_cond_wait(&state_changed, &sim_lock);
}

static CUresult expect(int pid, CUprocessState expected)
{
    REQUIRE(pid == getpid(), NOT_SUPPORTED);
    REQUIRE(state == expected, ILLEGAL_STATE);
    return CUDA_SUCCESS;
}

static CUresult become(CUprocessState next, CUresult result)
{
    state = next;
    pthread_cond_broadcast(&state_changed);
    return result;
}

static void pause_unlocked(unsigned microseconds)
{
    pthread_mutex_unlock(&sim_lock);
    usleep(microseconds);
    pthread_mutex_lock(&sim_lock);
}

CUresult cuCheckpointProcessGetState(int pid, CUprocessState *answer)
{
    ENTER(NEED_INIT);
    REQUIRE(pid == getpid(), NOT_SUPPORTED);
    return ANSWER(answer, state);
}

CUresult cuCheckpointProcessLock(int pid, CUcheckpointLockArgs *arguments)
{
    ENTER(NEED_INIT);
    TRY(expect(pid, CU_PROCESS_STATE_RUNNING));
    int64_t deadline =
        arguments && arguments->timeoutMs ? clock_ns() + arguments->timeoutMs * NS_PER_MS : NEVER;
    while (!queue_is_empty()) {
        REQUIRE(clock_ns() < deadline, NOT_READY);
        pause_unlocked(POLL_US);
    }
    return become(CU_PROCESS_STATE_LOCKED, CUDA_SUCCESS);
}

CUresult cuCheckpointProcessCheckpoint(int pid, CUcheckpointCheckpointArgs *arguments)
{
    ENTER(NEED_INIT);
    TRY(expect(pid, CU_PROCESS_STATE_LOCKED));
    for (int physical = 0; physical < SIM_DEVICE_LIMIT; physical++)
        if ((saved[physical] = ledger_own_use(physical)))
            ledger_refund(physical, saved[physical]);
    return become(CU_PROCESS_STATE_CHECKPOINTED, CUDA_SUCCESS);
}

CUresult cuCheckpointProcessRestore(int pid, CUcheckpointRestoreArgs *arguments)
{
    ENTER(NEED_INIT);
    TRY(expect(pid, CU_PROCESS_STATE_CHECKPOINTED));
    REQUIRE(!restore_has_failed, OPERATING_SYSTEM);
    const char *duration = getenv("CULVERT_SIM_RESTORE_MS");
    pause_unlocked(duration ? 1000 * (unsigned)strtoul(duration, NULL, 10) : RESTORE_US);
    for (int physical = 0; physical < SIM_DEVICE_LIMIT; physical++)
        restore_has_failed |= saved[physical] && !ledger_charge(physical, saved[physical]);
    REQUIRE(!restore_has_failed, OUT_OF_MEMORY);
    return become(CU_PROCESS_STATE_LOCKED, CUDA_SUCCESS);
}

CUresult cuCheckpointProcessUnlock(int pid, CUcheckpointUnlockArgs *arguments)
{
    ENTER(NEED_INIT);
    TRY(expect(pid, CU_PROCESS_STATE_LOCKED));
    return become(CU_PROCESS_STATE_RUNNING, CUDA_SUCCESS);
}
