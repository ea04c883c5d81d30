#include "worker/policy/suspend/leaving.h"

#include "worker/backing/moves.h"
#include "worker/policy/suspend/checkpoint.h"
#include "worker/policy/suspend/queue.h"
#include "worker/policy/suspend/room.h"

bool is_suspended;

void ledger_note_moving(bool is_moving)
{
    own_ledger->slots[own_account->terms.ledger_slot].changed = is_moving ? NEVER : clock_ns();
}

static enum blocker move_out(const uint64_t *bytes, bool is_for_checkpoint)
{
    CUresult result = CUDA_SUCCESS;
    ledger_note_moving(true);
    for (CUdevice device = 0; !result && device < SWAP_GPU_LIMIT; device++)
        result = moves_out(device, bytes ? bytes[device] : UINT64_MAX, is_for_checkpoint);
    ledger_note_moving(false);
    return !result                                ? BLOCKER_NONE
           : result == CUDA_ERROR_OUT_OF_MEMORY   ? BLOCKER_HOST_MEMORY
           : result == CUDA_ERROR_INVALID_CONTEXT ? BLOCKER_NO_CONTEXT
                                                  : BLOCKER_FAULT;
}

enum blocker swap_out_everything(void)
{
    return move_out(NULL, false);
}

enum blocker swap_out(const uint64_t *bytes, bool only_if_idle)
{
    if (is_suspended)
        return BLOCKER_NONE;
    struct attempt attempt = attempt_begin(only_if_idle);
    enum blocker blocker =
        gate_admission() == ADMITS_ALL ? drain(&attempt, ADMITS_PASSIVE) : BLOCKER_NONE;
    if (!blocker)
        blocker = move_out(bytes, false);
    gate_reopen();
    return blocker;
}

static uint64_t host_memory_to_swap_out(void)
{
    const struct account_swap *swap = &own_account->swap;
    return sub_sat(movable_bytes(swap), swap->host_used - swap->host_needed);
}

// The driver's checkpoint is twenty times as slow as swapping, so it gets only what is left.
static enum blocker take_off_the_gpu(struct attempt *attempt, const char *driver_file)
{
    uint64_t room = own_account->suspension.host_room;
    uint64_t for_memory = host_memory_to_swap_out();
    uint64_t for_contexts;
    enum blocker blocker = drain(attempt, ADMITS_PASSIVE) ?: blocker_now();
    if (blocker || !attempt->devices)
        return blocker ?: BLOCKER_NO_CONTEXT;
    if (for_memory > room)
        return BLOCKER_HOST_MEMORY;
    if ((blocker = move_out(NULL, true)))
        return blocker;
    *attempt = attempt_begin(attempt->gives_way);
    if ((blocker = drain(attempt, ADMITS_NONE)) || !attempt->devices)
        return blocker ?: BLOCKER_NO_CONTEXT;
    if (!room_measure(driver_file, attempt->devices, &for_contexts))
        return BLOCKER_NO_NVML;
    if (for_contexts > room - for_memory)
        return BLOCKER_HOST_MEMORY;
    return attempt->gives_way && gate_has_waiters() ? BLOCKER_CALL : checkpoint_take();
}

enum blocker suspend(bool only_if_idle, const char *driver_path)
{
    struct account_suspension *shared = &own_account->suspension;
    enum blocker blocker = checkpoint_prepare(driver_path) ?: blocker_now();
    if (blocker)
        return blocker;
    struct attempt attempt = attempt_begin(only_if_idle);
    shared->state = STATE_SUSPENDING;
    if ((blocker = take_off_the_gpu(&attempt, queue_open(driver_path)))) {
        shared->state = STATE_RUNNING;
        gate_reopen();
        return blocker;
    }
    shared->saved_bytes = room_settle() + swapped_bytes(&own_account->swap);
    is_suspended = true;
    gate_postpone(true);
    return BLOCKER_NONE;
}
