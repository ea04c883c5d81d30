#include "server/sharing/swap.h"

#include "server/sharing/earmarks.h"
#include "server/sharing/suspension.h"
#include "server/sharing/swap_policy.h"
#include "server/sharing/warm.h"

#define EXCHANGE_POLL_NS NS_PER_MS
#define TURN_POLL_NS (5 * NS_PER_MS)
#define STUCK_POLL_NS (50 * NS_PER_MS)
#define BUSY_RETRY_NS (20 * NS_PER_MS) // for one that seemed idle and was not
#define RETRY_NS NS_PER_S
#define SILENCE_NS (10 * NS_PER_S) // then a worker counts as stopped, and holds up no other
#define LONGEST_ALLOCATION_NS (30 * NS_PER_S) // behind clients that refuse
#define MARGIN_PIECES 2

void swap_open(const char *address)
{
    swap_server = hash_bytes(0, address, strlen(address));
    swap_space_start();
}

static void count(uint64_t *total, uint64_t *counted, uint64_t now)
{
    *total += min_u64(sub_sat(now, *counted), LARGEST_FIGURE);
    *counted = now;
}

static void count_for_tenant(struct client *client)
{
    const struct account_swap *swap = &client->account->swap;
    count(&client->tenant->room_wait_ns, &client->swap.waited_ns, swap->waited_ns);
    count(&client->tenant->swapped_in, &client->swap.counted_in, swap->bytes_in);
    count(&client->tenant->swapped_out, &client->swap.counted_out, swap->bytes_out);
}

static void deliver(const struct client *from, const struct client *to)
{
    for (unsigned i = 0; i < SWAP_GPU_LIMIT; i++) {
        const struct swap_gpu *gpu = &from->account->swap.gpus[i];
        struct swap_gpu *wanted = gpu->ordered ? swap_gpu_of(to, gpu->uuid) : NULL;
        if (wanted)
            wanted->delivered += sub_sat(from->swap.before[i], gpu->movable);
    }
}

static void hear_of_order(struct client *client, int64_t now)
{
    const struct account_swap *swap = &client->account->swap;
    struct swap_standing *standing = &client->swap;
    if (!standing->is_leaving)
        return;
    struct client *waiter = client_find(standing->leaves_for);
    bool is_obeyed = swap->obeyed == swap->order;
    if (waiter) {
        waiter->swap.settled_at = clock_ns(); // it may have obeyed since `now`
        waiter->swap.awaits_others |= !is_obeyed;
    }
    uint64_t swapped = swapped_bytes(swap);
    if (swapped != standing->swapped)
        standing->last_sign = now;
    standing->swapped = swapped;
    if (!is_obeyed && now - standing->last_sign < SILENCE_NS)
        return;
    standing->is_leaving = false;
    standing->refusal = is_obeyed ? swap->refusal : BLOCKER_CALL;
    bool is_busy = is_obeyed && standing->was_idle &&
                   (standing->refusal == BLOCKER_CALL || standing->refusal == BLOCKER_WORK);
    if (standing->refusal) {
        standing->was_idle = is_busy;
        standing->refuses_until = now + (is_busy     ? BUSY_RETRY_NS
                                         : is_obeyed ? RETRY_NS
                                                     : SILENCE_NS);
    }
    if (is_busy && standing->refusal == BLOCKER_WORK) // it makes no call that would show this
        client->account->swap.last_use = now + SWAP_PULSE_NS;
    if (waiter)
        deliver(client, waiter);
}

static void hear_of_request(struct client *client, int64_t now)
{
    const struct account_swap *swap = &client->account->swap;
    struct swap_standing *standing = &client->swap;
    uint32_t request = swap->request;
    if (request == standing->request)
        return;
    if (standing->granted_at) {
        swap_policy_note_return(swap->bytes_in - standing->bytes_in, now - standing->granted_at);
        standing->turn_began = standing->keeps_turn ? standing->turn_began : now;
    }
    standing->request = request;
    standing->granted_at = 0;
    standing->asked_at = standing->planned_at = now;
    standing->growth = 0;
    if (wants_room(client) && standing->was_idle && swapped_bytes(swap)) {
        const struct client *waiter = client_find(standing->leaves_for);
        swap_policy_note_request(client, waiter && waiter->swap.granted_at, now);
        standing->was_idle = false;
    }
}

static uint64_t swap_left_for(const struct client *client)
{
    return sub_sat(swap_usable() + min_u64(client->account->swap.host_needed, LARGEST_FIGURE),
                   swap_space_now().needed);
}

static void answer_question(const struct client *client, int64_t now)
{
    struct account_swap *swap = &client->account->swap;
    if (client->swap.question == swap->answer)
        return;
    for (struct swap_gpu *gpu = swap->gpus; gpu < swap->gpus + SWAP_GPU_LIMIT; gpu++) {
        if (!gpu->size)
            continue;
        struct supply supply = supply_for(&(struct want){client, gpu->uuid, 0}, now);
        gpu->reclaimable = min_u64(supply.movable, swap_left_for(client));
        gpu->others_movable = supply.movable;
        gpu->largest_other = supply.largest;
    }
    swap->answer = client->swap.question;
}

static void order_out(struct client *client, const struct want *want, uint64_t bytes, int64_t now)
{
    struct account_swap *swap = &client->account->swap;
    struct swap_standing *standing = &client->swap;
    const struct swap_gpu *from = swap_gpu_of(client, want->uuid);
    bool is_idle = readiness_of(client, want, now) == READY_IDLE;
    for (unsigned i = 0; i < SWAP_GPU_LIMIT; i++) {
        swap->gpus[i].ordered = &swap->gpus[i] == from ? bytes : 0;
        standing->before[i] = swap->gpus[i].movable;
    }
    standing->swapped = swapped_bytes(swap);
    standing->was_idle = is_idle && (!standing->swapped || standing->was_idle);
    standing->is_leaving = true;
    standing->leaves_for = want->client->worker;
    standing->last_sign = now;
    standing->host_target = min_u64(swap->host_needed, LARGEST_FIGURE) + bytes;
    swap->host_allowed = UINT64_MAX;
    swap->only_if_idle = is_idle;
    swap->order++;
    suspension_wake(&client->account->suspension);
}

// It takes a piece more if swap has room, for what the driver allocates by itself. Where swap is
// short, memory goes in rounds, into the space that the incoming client leaves.
static void make_room(struct client *waiter, const struct want *want, int64_t now)
{
    uint64_t piece = piece_bytes_for(swap_gpu_of(waiter, want->uuid)->size);
    uint64_t headroom = swap_left_for(waiter) >= want->bytes + 2 * piece ? piece : 0;
    uint64_t left = want->bytes + headroom;
    bool is_stalled = now - waiter->swap.planned_at > RETRY_NS;
    for (struct client *client; left > headroom && (client = next_to_leave(want, now));) {
        uint64_t bytes = min_u64(left, swap_gpu_of(client, want->uuid)->movable);
        uint64_t space = swap_spare_of(client) + max_u64(swap_space_left(MARGIN_PIECES * piece),
                                                         is_stalled ? MARGIN_PIECES * piece : 0);
        if (space) {
            order_out(client, want, min_u64(bytes, space), now);
            waiter->swap.planned_at = now;
        }
        if (bytes > space) {
            waiter->swap.growth += left - space;
            return;
        }
        left -= bytes;
    }
}

// Even all that can move is too little, so the contexts of another client have to go.
static void suspend_for(const struct want *want, uint64_t lacking, int64_t now)
{
    struct client *best = NULL;
    enum readiness best_readiness = NOT_YET;
    uint64_t fixed = 0;
    for (struct client *client = clients_first(); client; client = client->next) {
        const struct swap_gpu *gpu = swap_gpu_of(client, want->uuid);
        if (client == want->client || !gpu || !suspension_is_possible(client))
            continue;
        uint64_t contexts = sub_sat(client->tenant->ledger->slots[client->ledger_slot].gpu,
                                    gpu->movable + gpu->swapped);
        if (contexts > min_u64(gpu->size, LARGEST_FIGURE)) // a prediction, and a wrong one
            continue;
        fixed += contexts;
        enum readiness readiness = readiness_of(client, want, now);
        if (readiness < best_readiness) {
            best = client;
            best_readiness = readiness;
        }
    }
    if (best && fixed >= lacking && !suspension_is_under_way())
        suspension_ask(best, best_readiness == READY_IDLE ? ORDER_SUSPEND_IF_IDLE : ORDER_SUSPEND);
}

enum ruling {
    RULING_GRANT,
    RULING_WAIT,        // for the end of a turn; later requests wait behind it
    RULING_STAND_ASIDE, // the room may never come
    RULING_REFUSE,
};

static enum ruling judge_want(const struct want *want, int64_t now)
{
    const struct client *client = want->client;
    bool allocates = client->account->swap.allocates;
    struct supply supply = supply_for(want, now);
    if (allocates && want->bytes &&
        (want->bytes > min_u64(supply.movable, swap_left_for(client)) ||
         (want->bytes > supply.willing && now - client->swap.asked_at > LONGEST_ALLOCATION_NS)))
        return RULING_REFUSE;
    if (want->bytes > supply.movable && !warm_give_way())
        suspend_for(want, want->bytes - supply.movable, now);
    return want->bytes > supply.willing ? RULING_STAND_ASIDE
           : want->bytes > supply.ready ? RULING_WAIT
                                        : RULING_GRANT;
}

static void set_grant(struct client *client, bool is_granted, int64_t now)
{
    struct account_swap *swap = &client->account->swap;
    if (is_granted == (client->swap.granted_at != 0))
        return;
    client->swap.granted_at = is_granted ? now : 0;
    client->swap.planned_at = now;
    client->swap.bytes_in = swap->bytes_in;
    swap->granted = is_granted ? client->swap.request : 0;
    suspension_wake(&client->account->suspension);
}

// Returns whether later requests for its GPUs must wait.
static bool serve(struct client *client, int64_t now)
{
    struct account_swap *swap = &client->account->swap;
    struct want want;
    int64_t measured_at = swap->measured_at;
    bool is_silent = measured_at < now - SILENCE_NS || measured_at > now + SILENCE_NS ||
                     swap->refused == client->swap.request;
    if (!is_silent && (measured_at <= client->swap.settled_at || client->swap.awaits_others ||
                       client->swap.is_leaving)) {
        if (!client->swap.granted_at)
            suspension_wake(&client->account->suspension);
        loop_wake_by(now + EXCHANGE_POLL_NS);
        return true;
    }
    enum ruling ruling = is_silent ? RULING_STAND_ASIDE : RULING_GRANT;
    for (unsigned i = 0; !is_silent && i < SWAP_GPU_LIMIT; i++)
        if (want_of(client, i, &want))
            ruling = (enum ruling)max_u64(ruling, judge_want(&want, now));
    set_grant(client, ruling == RULING_GRANT, now);
    client->swap.growth = 0;
    for (unsigned i = 0; ruling == RULING_GRANT && i < SWAP_GPU_LIMIT; i++)
        if (want_of(client, i, &want) && want.bytes && swap_gpu_of(client, want.uuid))
            make_room(client, &want, now);
    if (ruling == RULING_REFUSE) {
        swap->refused = client->swap.request;
        suspension_wake(&client->account->suspension);
    }
    loop_wake_by(now + (ruling == RULING_GRANT  ? EXCHANGE_POLL_NS
                        : ruling == RULING_WAIT ? TURN_POLL_NS
                                                : STUCK_POLL_NS));
    return ruling <= RULING_WAIT;
}

static bool is_held_up(const struct client *client)
{
    struct want want;
    for (const struct client *other = clients_first(); other; other = other->next)
        for (unsigned i = 0; other->swap.holds_gpus && i < SWAP_GPU_LIMIT; i++)
            if (want_of(client, i, &want) && wanted_gpu(other, want.uuid))
                return true;
    return false;
}

static unsigned class_of(const struct client *client)
{
    return client->swap.granted_at ? 0 : client->swap.keeps_turn ? 1 : 2;
}

static struct client *next_request(void)
{
    struct client *best = NULL;
    for (struct client *at = clients_first(); at; at = at->next)
        if (wants_room(at) && !at->swap.is_judged &&
            (!best || class_of(at) < class_of(best) ||
             (class_of(at) == class_of(best) && at->swap.asked_at < best->swap.asked_at)))
            best = at;
    return best;
}

static void serve_requests(int64_t now)
{
    for (struct client *client = clients_first(); client; client = client->next) {
        client->swap.is_judged = client->swap.holds_gpus = false;
        if (wants_room(client) && !client->swap.granted_at)
            client->swap.keeps_turn = has_its_turn(client, now);
    }
    for (struct client *client; (client = next_request());) {
        client->swap.is_judged = true;
        if (is_held_up(client)) {
            set_grant(client, false, now);
            client->swap.settled_at = now;
            client->swap.holds_gpus = true;
        } else {
            client->swap.holds_gpus = serve(client, now);
        }
    }
}

static void exchange(int64_t now)
{
    bool anyone_is_out = false;
    bool anyone_waits = false;
    for (struct client *client = clients_first(); client; client = client->next) {
        hear_of_order(client, now);
        hear_of_request(client, now);
        anyone_waits |= wants_room(client) || client->swap.is_leaving;
        anyone_is_out |= anyone_waits || swapped_bytes(&client->account->swap);
    }
    for (const struct client *client = clients_first(); client; client = client->next) {
        struct account_swap *swap = &client->account->swap;
        if (swap_size)
            swap->size = swap_size;
        if (atomic_exchange(&swap->anyone_is_out, anyone_is_out) < anyone_is_out)
            suspension_wake(&client->account->suspension);
    }
    serve_requests(now);
    if (!anyone_waits)
        swap_space_offer(now);
    swap_space_step();
    if (anyone_is_out)
        loop_wake_by(now + SWAP_PULSE_NS);
}

// Workers that it took over from a server with swap still look to it, even if it has none.
void swap_step(void)
{
    int64_t now = clock_ns();
    bool is_on = swap_size;
    for (struct client *client = clients_first(); client; client = client->next) {
        count_for_tenant(client);
        client->swap.awaits_others = false;
        client->swap.question = client->account->swap.question;
        client->account->swap.manager_seen = now;
        is_on |= client->account->swap.size != 0;
    }
    if (is_on)
        exchange(now);
    earmarks_update();
    for (const struct client *client = clients_first(); client; client = client->next)
        answer_question(client, now);
}
