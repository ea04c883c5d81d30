// Under swap the manager says whose turn it is to take room, and has others make it. Otherwise, or
// once the manager is gone, workers take their turns by a lock.
#include "worker/policy/suspend/returning.h"

#include "worker/backing/moves.h"
#include "worker/core/status.h"
#include "worker/policy/suspend/checkpoint.h"
#include "worker/policy/suspend/claims.h"
#include "worker/policy/suspend/leaving.h"
#include "worker/policy/suspend/nvml.h"
#include "worker/policy/suspend/queue.h"
#include "worker/policy/suspend/releases.h"
#include "worker/policy/suspend/room.h"

#define EXCHANGE_POLL_NS (300 * NS_PER_US) // while another client is making room
#define TURN_POLL_NS (20 * NS_PER_MS)
#define ROOM_POLL_NS (100 * NS_PER_MS)
#define LONG_WAIT_NS (40 * NS_PER_S) // longer than a turn; then the program is told
#define STEADY_ROOM_NS NS_PER_S
#define STALL_LIMIT 2
#define STALL_MEMORY_NS NS_PER_S

#define EACH_DEVICE(device, mask)                                                                  \
    for (CUdevice device = 0; device < SWAP_GPU_LIMIT; device++)                                   \
        if ((mask) >> device & 1)

int64_t returned_at;

static struct {
    int64_t began, counted_to, progressed;
    const char *driver_file;
    int64_t crowded_at; // when there was last no room for its contexts
    unsigned claim_serial;
    uint64_t claim_base; // what was free or delivered when the claim was first seen
    unsigned stalls;     // steps that brought nothing back although there seemed to be room
    int64_t stalled_at;
} request;

static uint32_t wanted_devices(const struct claim *claim)
{
    uint32_t devices = is_suspended ? room_devices() : 0;
    for (CUdevice device = 0; device < SWAP_GPU_LIMIT; device++)
        if (own_account->swap.gpus[device].swapped || (claim->state && claim->device == device))
            devices |= 1U << device;
    return devices;
}

// With neither a context nor NVML it cannot see what is free, and goes by what others have freed.
static uint64_t claim_need(const struct claim *claim, bool sees, uint64_t *available)
{
    if (!sees)
        *available = own_account->swap.gpus[claim->device].delivered;
    if (request.claim_serial != claim->serial)
        request.claim_base = claim->beyond_free || !sees ? *available : 0;
    request.claim_serial = claim->serial;
    return request.claim_base + claim->bytes;
}

struct lack {
    bool of_anything;
    bool for_contexts;
};

static struct lack measure(const struct claim *claim, int64_t now)
{
    struct account_swap *swap = &own_account->swap;
    struct lack lack = {0};
    uint32_t devices = wanted_devices(claim);
    EACH_DEVICE(device, devices)
    {
        struct swap_gpu *gpu = &swap->gpus[device];
        uint64_t contexts = 0;
        uint64_t available = 0;
        bool is_claimed = claim->state == CLAIM_PENDING && claim->device == device;
        bool sees = is_suspended ? room_read(device, &contexts, &available)
                                 : moves_read_free(device, &available) ||
                                       (is_claimed &&
                                        room_read_free(request.driver_file, device, &available));
        uint64_t need = sees ? contexts + gpu->swapped : is_suspended;
        lack.for_contexts |= is_suspended && (!sees || contexts > available);
        if (is_claimed)
            need += claim_need(claim, sees, &available);
        uint64_t shortfall = sub_sat(need, available);
        if (!shortfall && gpu->swapped && request.stalls >= STALL_LIMIT)
            shortfall = piece_bytes_for(gpu->size);
        if (shortfall)
            room_name_crowded(device, need);
        gpu->needed =
            need + (claim->state == CLAIM_MET && claim->device == device ? claim->bytes : 0);
        gpu->shortfall = shortfall;
        lack.of_anything |= shortfall != 0;
    }
    if (lack.for_contexts)
        request.crowded_at = clock_ns();
    swap->wanted_gpus = devices;
    swap->allocates = claim->state == CLAIM_PENDING;
    swap->measured_at = now;
    return lack;
}

static void count_wait(void)
{
    int64_t now = clock_ns();
    own_account->swap.waited_ns += (uint64_t)(now - request.counted_to);
    request.counted_to = now;
}

void return_end(void)
{
    queue_leave();
    status->waits_for_room = false;
    if (!request_is_posted(&own_account->swap))
        return;
    count_wait();
    nvml_stop();
    own_account->swap.request++;
    doorbell_ring();
}

// A process outside culvert that has just given up the room may be about to take it again.
static bool room_is_steady(uint32_t devices)
{
    EACH_DEVICE(device, devices)
    if (own_account->swap.gpus[device].delivered)
        return true;
    return !request.crowded_at || clock_ns() - request.crowded_at > STEADY_ROOM_NS;
}

// What is free counts only once the manager has told the other workers to leave it.
static bool restore(const struct claim *claim)
{
    own_account->suspension.state = STATE_RESUMING;
    ask_manager();
    if (measure(claim, clock_ns()).for_contexts)
        return false;
    nvml_stop();
    gate_postpone(false);
    if (!checkpoint_restore()) {
        gate_postpone(true);
        return false;
    }
    releases_catch_up();
    is_suspended = false;
    gate_set(ADMITS_PASSIVE);
    return true;
}

static bool bring_memory_back(bool seemed_to_fit)
{
    uint64_t moved = 0;
    ledger_note_moving(true);
    for (CUdevice device = 0; device < SWAP_GPU_LIMIT; device++)
        moved += moves_in(device);
    ledger_note_moving(false);
    request.stalls = moved ? 0 : request.stalls + seemed_to_fit;
    if (seemed_to_fit)
        request.stalled_at = clock_ns();
    return moved;
}

static void admit_calls(void)
{
    struct account_suspension *shared = &own_account->suspension;
    returned_at = clock_ns();
    shared->last_call = own_account->swap.last_use = returned_at;
    shared->saved_bytes = 0;
    shared->state = STATE_RUNNING;
    status->waits_for_room = false;
    gate_set(ADMITS_ALL);
}

static int64_t wait_for_room(int64_t rest)
{
    if (is_suspended || !swap_is_on())
        own_account->suspension.state = STATE_WAITING_FOR_ROOM;
    status->waits_for_room = !swap_is_on() || clock_ns() - request.progressed > LONG_WAIT_NS;
    return rest;
}

// Without swap nobody can take room back from it, so it takes all that it needs or none.
static bool may_take_room_alone(struct lack lack, uint32_t devices)
{
    EACH_DEVICE(device, devices)
    queue_show_lack(device, swap_is_on() && own_account->swap.gpus[device].shortfall);
    if (swap_is_on() || !lack.of_anything)
        return true;
    queue_leave();
    if (!is_suspended)
        swap_out_everything();
    return false;
}

int64_t return_step(const char *driver_file)
{
    struct account_swap *swap = &own_account->swap;
    struct claim claim = claim_now();
    int64_t now = clock_ns();
    if (!is_suspended && !swapped_bytes(swap) && claim.state != CLAIM_PENDING) {
        if (gate_admission() != ADMITS_ALL)
            admit_calls();
        if (claim.state != CLAIM_MET)
            return NEVER;
    }
    if (!request_is_posted(swap)) {
        request = (__typeof__(request)){
            .began = now, .counted_to = now, .progressed = now, .driver_file = driver_file};
        EACH_DEVICE(device, UINT32_MAX)
        swap->gpus[device].delivered = 0;
        measure(&claim, now);
        swap->request++;
        doorbell_ring();
    }
    count_wait();
    if (now - request.stalled_at > STALL_MEMORY_NS)
        request.stalls = 0;

    bool is_managed = manager_is_there(request.began);
    if (claim.state == CLAIM_PENDING && (!is_managed || swap->refused == swap->request)) {
        if (!is_managed)
            swap->gpus[claim.device].earmarked = 0;
        return_end();
        claim_settle(CLAIM_REFUSED);
        return 0;
    }
    // What is free counts only once it is this worker's turn.
    bool has_turn = is_managed ? swap->granted == swap->request : queue_try_enter();
    struct lack lack = measure(&claim, has_turn ? swap->measured_at : now);
    if (is_managed)
        queue_leave();
    if (!has_turn)
        return is_managed ? wait_for_room(TURN_POLL_NS) : TURN_POLL_NS;
    if (!is_managed && !may_take_room_alone(lack, swap->wanted_gpus))
        return wait_for_room(ROOM_POLL_NS);
    if (is_suspended) {
        swap->measured_at = now;
        if (lack.for_contexts || !room_is_steady(swap->wanted_gpus))
            return wait_for_room(TURN_POLL_NS);
        return restore(&claim) ? 0 : wait_for_room(ROOM_POLL_NS);
    }
    if (swapped_bytes(swap)) {
        bool has_moved = bring_memory_back(!lack.of_anything);
        request.progressed = has_moved ? clock_ns() : request.progressed;
        measure(&claim, now);
        return has_moved ? 0 : wait_for_room(is_managed ? EXCHANGE_POLL_NS : TURN_POLL_NS);
    }
    swap->measured_at = now;
    if (lack.of_anything)
        return wait_for_room(EXCHANGE_POLL_NS);
    nvml_stop();
    admit_calls();
    if (claim.state == CLAIM_PENDING)
        claim_settle(CLAIM_MET);
    return TURN_POLL_NS;
}
