#include "server/sharing/suspension.h"

#include "base/log.h"
#include "os/cgroup.h"
#include "protocol/host_usage.h"
#include "server/sharing/host_usage.h"
#include "server/sharing/swap_space.h"
#include "server/sharing/warm.h"
#include "server/state/gpus.h"

#define IDLE_NS NS_PER_S // a client must be as idle as this to give up its room
#define ANSWER_POLL_NS (10 * NS_PER_MS)
#define ROOM_POLL_NS (250 * NS_PER_MS)
#define PROMPT_ANSWER_NS (10 * NS_PER_S)
#define LONGEST_ANSWER_NS (120 * NS_PER_S) // after which a worker holds up no other
#define RETRY_NS (5 * NS_PER_S)
#define HOST_RESERVE_BYTES (256 * MIB)

static const char *const blockers[BLOCKER_COUNT] = {
    [BLOCKER_OLD_DRIVER] = "the driver cannot checkpoint; that takes version 570 or later",
    [BLOCKER_NO_CONTEXT] = "it has no context on a GPU",
    [BLOCKER_FAULT] = "it has had a fault on the GPU",
    [BLOCKER_IPC_MEMORY] = "it has exported or opened IPC memory",
    [BLOCKER_IPC_EVENT] = "it has an IPC event",
    [BLOCKER_SHARED_HANDLE] = "it has exported or imported a shareable memory handle",
    [BLOCKER_SHARED_POOL] = "it has exported or imported a memory pool",
    [BLOCKER_MULTICAST] = "it has made a multicast object",
    [BLOCKER_PROFILER] = "it has been profiled",
    [BLOCKER_MANAGED] = "it has __managed__ variables",
    [BLOCKER_HOST_MAPPING] = "it has mapped host memory from cuMemCreate",
    [BLOCKER_CAPTURE] = "it has an open capture",
    [BLOCKER_CALL] = "it is in a call that has not returned",
    [BLOCKER_WORK] = "it has work that is still running",
    [BLOCKER_HOST_MEMORY] =
        "the host has too little memory to hold its GPU memory, within its tenant's `host_memory`",
    [BLOCKER_NO_NVML] = "its worker cannot ask NVML for room; see the server's log",
    [BLOCKER_DRIVER_REFUSED] = "the driver has refused; see the server's log",
};

static int64_t idle_limit_ns;

static const char *text_of(uint32_t blocker)
{
    return blocker < BLOCKER_COUNT ? blockers[blocker] : "its worker gives no known reason";
}

static bool can_suspend(const struct client *client)
{
    return client->service == SERVICE_CUDA && client->account;
}

// Zero also until the worker has begun to serve.
static int64_t idle_time(const struct client *client)
{
    const struct account_suspension *shared = &client->account->suspension;
    int64_t last = shared->last_call;
    int64_t now = clock_ns();
    return shared->waiting_calls || last <= 0 || last > now ? 0 : now - last;
}

struct suspension_view suspension_view(const struct client *client)
{
    if (!can_suspend(client))
        return (struct suspension_view){.activity = ACTIVITY_RUNNING};
    const struct account_suspension *shared = &client->account->suspension;
    struct suspension_view view = {
        .held = shared->held, .idle_ns = idle_time(client), .saved_bytes = shared->saved_bytes};
    view.is_suspended = shared->state > STATE_SUSPENDING;
    view.swap_blocker =
        shared->blocker == BLOCKER_CAPTURE || shared->blocker == BLOCKER_FAULT
            ? text_of(shared->blocker)
        : clock_ns() < client->swap.refuses_until + IDLE_NS && !client->swap.was_idle
            ? text_of(client->swap.refusal)
            : NULL;
    switch (atomic_load(&shared->state)) {
    case STATE_SUSPENDING:
        view.activity = ACTIVITY_SUSPENDING;
        break;
    case STATE_SUSPENDED:
        view.activity = ACTIVITY_SUSPENDED;
        break;
    case STATE_WAITING_FOR_ROOM:
        view.activity = ACTIVITY_WAITING_FOR_ROOM;
        break;
    case STATE_RESUMING:
        view.activity = ACTIVITY_RESUMING;
        break;
    default:
        view.activity = request_is_posted(&client->account->swap) ? ACTIVITY_WAITING_FOR_ROOM
                        : swapped_bytes(&client->account->swap)   ? ACTIVITY_SWAPPED
                        : view.idle_ns >= IDLE_NS                 ? ACTIVITY_IDLE
                                                                  : ACTIVITY_RUNNING;
        view.blocker = text_of(shared->blocker);
        if (!view.blocker && shared->answered_at > shared->last_call)
            view.blocker = text_of(shared->refusal);
    }
    return view;
}

const char *activity_name(enum activity activity)
{
    static const char *const names[] = {
        "running", "idle", "swapped", "suspending", "suspended", "waiting for room", "resuming"};
    return names[activity];
}

static bool is_pending(const struct client *client)
{
    const struct account_suspension *shared = &client->account->suspension;
    return shared->answered != shared->serial;
}

static bool is_leaving(const struct client *client, int64_t asked_within_ns)
{
    return can_suspend(client) && is_pending(client) &&
           client->account->suspension.order != ORDER_RESUME &&
           clock_ns() - client->suspension_asked < asked_within_ns;
}

// Those that are being suspended have first claim.
static uint64_t host_room_for(const struct client *client)
{
    struct cgroup_memory group = cgroup_tightest_memory();
    uint64_t available = machine_available_memory();
    if (available == UINT64_MAX) // a checkpoint must not find out by trying
        return 0;
    uint64_t room = min_u64(available, group.limit - group.unreclaimable);
    room = sub_sat(room, HOST_RESERVE_BYTES);
    if (client->tenant->allowance.host_memory) {
        host_usage_refresh();
        room = min_u64(room, sub_sat(client->tenant->allowance.host_memory,
                                     host_usage_of(client->tenant->ledger).memory));
    }
    room += sub_sat(swap_usable(), swap_space_now().needed + swap_spare_of(client));
    for (const struct client *other = clients_first(); other; other = other->next)
        if (other != client && is_leaving(other, LONGEST_ANSWER_NS))
            room = sub_sat(room, max_u64(gpus_held(other->worker),
                                         other->tenant->ledger->slots[other->ledger_slot].gpu));
    return room;
}

uint32_t suspension_ask(struct client *client, enum suspension_order order)
{
    if (!can_suspend(client))
        return 0;
    struct account_suspension *shared = &client->account->suspension;
    client->suspension_asked = clock_ns();
    shared->host_room = host_room_for(client);
    shared->order = order;
    uint32_t serial = ++shared->serial;
    suspension_wake(shared);
    return serial;
}

enum suspension_outcome suspension_outcome(const struct client *client, uint32_t serial,
                                           const char **reason)
{
    *reason = "it does not use CUDA on this server";
    if (!can_suspend(client))
        return SUSPENSION_REFUSED;
    const struct account_suspension *shared = &client->account->suspension;
    if (shared->answered == serial)
        *reason = text_of(shared->refusal);
    else if (shared->serial != serial)
        *reason = "a later order has taken this one's place";
    else
        return SUSPENSION_PENDING;
    return *reason ? SUSPENSION_REFUSED : SUSPENSION_DONE;
}

void suspension_open(int64_t idle_ns)
{
    idle_limit_ns = idle_ns;
}

static bool is_running(const struct client *client)
{
    return can_suspend(client) && client->account->suspension.state == STATE_RUNNING &&
           !is_pending(client);
}

// How long until it has been idle for `idle_ns`. One that has refused is left alone for a while.
static int64_t time_until_idle(const struct client *client, int64_t idle_ns, int64_t retry_ns)
{
    int64_t left = idle_ns - idle_time(client);
    int64_t pause = client->suspension_asked + retry_ns - clock_ns();
    return client->account->suspension.refusal && pause > left ? pause : left;
}

static int64_t time_until_due(const struct client *client)
{
    return time_until_idle(client, idle_limit_ns, (int64_t)max_u64(idle_limit_ns, IDLE_NS));
}

bool suspension_is_possible(const struct client *client)
{
    const struct account_suspension *shared = &client->account->suspension;
    return is_running(client) && !shared->blocker &&
           (!shared->refusal || clock_ns() - client->suspension_asked > RETRY_NS);
}

static bool anyone_is_leaving(int64_t asked_within_ns)
{
    const struct client *client = clients_first();
    while (client && !is_leaving(client, asked_within_ns))
        client = client->next;
    return client;
}

bool suspension_is_under_way(void)
{
    return anyone_is_leaving(LONGEST_ANSWER_NS);
}

// A worker is watched while it may want room that another could give.
static void plan_next_step(void)
{
    int64_t now = clock_ns();
    bool any_out = false;
    bool any_in = false;
    for (const struct client *client = clients_first(); client; client = client->next) {
        if (!can_suspend(client))
            continue;
        const struct account_suspension *shared = &client->account->suspension;
        if (is_pending(client)) {
            bool prompt = now - client->suspension_asked < PROMPT_ANSWER_NS;
            loop_wake_by(now + (prompt ? ANSWER_POLL_NS : ROOM_POLL_NS));
        } else if (idle_limit_ns) {
            int64_t left = is_running(client) ? time_until_due(client) : idle_limit_ns;
            loop_wake_by(now + (left > ANSWER_POLL_NS ? left : ANSWER_POLL_NS));
        }
        any_in |= shared->state == STATE_RUNNING || shared->state == STATE_RESUMING;
        any_out |= shared->state != STATE_RUNNING && !shared->held;
        if (any_in && any_out)
            loop_wake_by(now + ROOM_POLL_NS);
    }
}

static bool may_hold_memory_on(const struct client *client, unsigned gpu)
{
    const struct survey *survey = gpus_survey();
    if (gpu == survey->count)
        return true;
    return survey->sight == SIGHT_CLEAR ? gpus_held_on(client->worker, gpu) != 0
                                        : gpus_list_names(client->devices, &survey->gpus[gpu]);
}

// Warm workers give way, and then the client that has been idle longest. If that is not enough, the
// next does.
static void make_room_for(const struct client *waiter)
{
    const struct survey *survey = gpus_survey();
    if (!gpus_sampled_since(clock_ns() - 2 * ROOM_POLL_NS))
        return;
    const struct account_suspension *shared = &waiter->account->suspension;
    unsigned gpu = 0;
    while (gpu < survey->count &&
           strncmp(survey->gpus[gpu].uuid, shared->crowded_gpu, SUSPENSION_UUID_BYTES) != 0)
        gpu++;
    struct client *idlest = NULL;
    for (struct client *other = clients_first(); other; other = other->next)
        if (is_running(other) && !other->account->suspension.blocker &&
            time_until_idle(other, IDLE_NS, RETRY_NS) <= 0 && may_hold_memory_on(other, gpu) &&
            (!idlest || idle_time(other) > idle_time(idlest)))
            idlest = other;
    if ((gpu < survey->count && survey->gpus[gpu].free >= shared->needed_bytes) ||
        warm_give_way() || !idlest)
        return;
    log_info("suspending idle client %d to make room for client %d", idlest->worker,
             waiter->worker);
    suspension_ask(idlest, ORDER_SUSPEND_IF_IDLE);
}

static void suspend_one_that_is_due(void)
{
    struct client *client = clients_first();
    while (client && !(is_running(client) && time_until_due(client) <= 0))
        client = client->next;
    if (client)
        suspension_ask(client, ORDER_SUSPEND_IF_IDLE);
}

// One at a time, so that each finds the room that the last has left.
void suspension_step(void)
{
    static int64_t last_leaving;
    if (idle_limit_ns && !anyone_is_leaving(PROMPT_ANSWER_NS))
        suspend_one_that_is_due();
    for (struct client *client = clients_first(); client; client = client->next) {
        if (!can_suspend(client) || client->account->swap.size ||
            client->account->suspension.state != STATE_WAITING_FOR_ROOM)
            continue;
        if (anyone_is_leaving(LONGEST_ANSWER_NS))
            last_leaving = clock_ns();
        else if (clock_ns() - last_leaving > 2 * ROOM_POLL_NS) // so the sample is a later one
            make_room_for(client);
    }
    plan_next_step();
}
