#include "worker/policy/suspend/suspend.h"

#include "base/log.h"
#include "os/thread.h"
#include "worker/backing/moves.h"
#include "worker/backing/store.h"
#include "worker/policy/suspend/claims.h"
#include "worker/policy/suspend/leaving.h"
#include "worker/policy/suspend/queue.h"
#include "worker/policy/suspend/releases.h"
#include "worker/policy/suspend/returning.h"

#define BUSY_STAY_NS (3 * NS_PER_S) // or a busy client's next call would undo an order unseen
#define UNMANAGED_TURN_NS (2 * NS_PER_S)
#define UNMANAGED_STEP_PIECES 8
#define UNMANAGED_POLL_NS (50 * NS_PER_MS)

// Only the suspension's thread uses these.
static struct account_suspension *shared;
static const char *driver_path;
static uint32_t serial; // of the latest order
static bool told_to_resume;
static int64_t stay_until;

static void answer(enum blocker refusal)
{
    shared->refusal = refusal;
    shared->answered_at = clock_ns();
    shared->answered = serial;
}

static void obey(enum suspension_order order)
{
    enum blocker refusal = BLOCKER_NONE;
    if (order != ORDER_RESUME && !is_suspended) {
        refusal = suspend(order == ORDER_SUSPEND_IF_IDLE, driver_path);
        bool stays = !refusal && order == ORDER_SUSPEND && gate_has_waiters();
        stay_until = stays ? clock_ns() + BUSY_STAY_NS : 0;
    }
    if (order != ORDER_SUSPEND_IF_IDLE) {
        told_to_resume = gate_admission() != ADMITS_ALL && order == ORDER_RESUME;
        shared->held = is_suspended && order == ORDER_HOLD;
    }
    if (is_suspended && !told_to_resume)
        shared->state = STATE_SUSPENDED;
    if (!told_to_resume)
        answer(refusal);
}

static void obey_swap_order(struct account_swap *swap)
{
    uint32_t order = swap->order;
    if (order == swap->obeyed)
        return;
    uint64_t bytes[SWAP_GPU_LIMIT];
    for (unsigned i = 0; i < SWAP_GPU_LIMIT; i++)
        bytes[i] = swap->gpus[i].ordered;
    swap->refusal = swap_out(bytes, swap->only_if_idle);
    swap->obeyed = order;
    doorbell_ring();
}

// An offer that cannot be taken is left standing, or the manager would repeat it at once.
static void take_offer(struct account_swap *swap)
{
    if (!swap->host_offered ||
        (!is_suspended && !store_grow_ahead(swap->host_offered, offer_unit(swap))))
        return;
    swap->host_offered = 0;
    doorbell_ring();
}

// Each of the rest returns how long it has nothing to do, unless the wakeup rings.

// A manager that dies must not leave clients swapped out for good, so the others make room unasked.
static int64_t give_way_unmanaged(const struct account_swap *swap)
{
    if (!swap->anyone_is_out || is_suspended)
        return NEVER;
    if (manager_is_there(0) || clock_ns() - returned_at < UNMANAGED_TURN_NS)
        return SWAP_PULSE_NS;
    uint64_t bytes[SWAP_GPU_LIMIT] = {0};
    bool is_asked = false;
    queue_open(driver_path);
    for (unsigned i = 0; i < SWAP_GPU_LIMIT; i++) {
        if (swap->gpus[i].movable && swap->host_needed < swap->size && queue_another_lacks(i)) {
            bytes[i] = UNMANAGED_STEP_PIECES * piece_bytes_for(swap->gpus[i].size);
            is_asked = true;
        }
    }
    return is_asked && !swap_out(bytes, false) ? UNMANAGED_POLL_NS : SWAP_PULSE_NS;
}

static int64_t return_if_wanted(void)
{
    int64_t stay = is_suspended && !told_to_resume ? stay_until - clock_ns() : 0;
    enum claim_state claim = claim_now().state;
    bool is_wanted =
        told_to_resume || gate_has_waiters() || claim == CLAIM_PENDING || claim == CLAIM_MET;
    int64_t rest = NEVER;
    if (is_wanted && !shared->held && stay <= 0)
        rest = return_step(queue_open(driver_path));
    if (rest == NEVER)
        return_end();
    if (told_to_resume && gate_admission() == ADMITS_ALL) {
        told_to_resume = false;
        answer(BLOCKER_NONE);
    }
    return is_wanted && stay > 0 ? stay : rest;
}

static _Noreturn void *take_orders(void *unused)
{
    (void)unused;
    struct account_swap *swap = &own_account->swap;
    thread_wake_promptly();
    for (;;) {
        uint32_t wakeup = shared->wakeup;
        if (shared->serial != serial) {
            serial = shared->serial;
            obey(shared->order);
        }
        obey_swap_order(swap);
        take_offer(swap);
        int64_t rest = give_way_unmanaged(swap);
        rest = (int64_t)min_u64(rest, return_if_wanted());
        // Without swap, it is quicker to bring everything back first.
        if (swap_is_on() || gate_admission() == ADMITS_ALL)
            moves_trim(swap->host_allowed, !is_suspended);
        struct timespec limit = {rest / NS_PER_S, rest % NS_PER_S};
        if (rest)
            syscall(SYS_futex, &shared->wakeup, FUTEX_WAIT, wakeup, rest == NEVER ? NULL : &limit,
                    NULL, 0);
    }
}

void suspension_start(const char *path, call_handler *const *served)
{
    release_handlers = served;
    driver_path = path;
    shared = &own_account->suspension;
    shared->last_call = own_account->swap.last_use = clock_ns();
    if (thread_start("culvert-suspend", take_orders, NULL))
        claims_start();
    else
        log_warn("a worker cannot start a thread, so it cannot be suspended; check `ulimit -u`");
}
