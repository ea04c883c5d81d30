#include "manager/turns.h"

#include <errno.h>
#include <stdlib.h>

#include "base/log.h"
#include "manager/clients.h"
#include "manager/turns_bell.h"
#include "manager/turns_policy.h"

#define SILENCE_LIMIT_NS                                                                           \
    (250 * NS_PER_MS) // then a worker counts as stopped, and its demand as none

struct gpu {
    struct gpu *next;
    uint8_t uuid[TURNS_UUID_BYTES];
    struct contest contest;
};

// One tenant on one GPU.
struct party {
    struct contender contender; // first, so that each points to the other
    struct tenant *tenant;
    struct gpu *gpu;
    unsigned seats;
};

// One worker, from when a second tenant is first present.
struct seat {
    struct seat *next;
    struct client *client; // null unless it was found in this turn of the loop
    struct turns_bell *bell;
    uint32_t pulse;
    int64_t last_sign;
    unsigned party_count;
    struct party *parties[TURNS_GPU_LIMIT]; // in the order of the account's GPUs
};

static struct gpu *gpus;
static struct seat *seats;
static int64_t deadline = NEVER;

static bool takes_turns(const struct client *client)
{
    return client->service == SERVICE_CUDA && client->account;
}

static bool has_several_tenants(void)
{
    const struct tenant *first = NULL;
    for (struct client *client = clients_first(); client; client = client->next) {
        if (!takes_turns(client))
            continue;
        if (first && client->tenant != first)
            return true;
        first = client->tenant;
    }
    return false;
}

static struct gpu *gpu_with(const uint8_t uuid[TURNS_UUID_BYTES])
{
    for (struct gpu *gpu = gpus; gpu; gpu = gpu->next)
        if (memcmp(gpu->uuid, uuid, sizeof gpu->uuid) == 0)
            return gpu;
    struct gpu *gpu = calloc(1, sizeof *gpu);
    if (gpu) {
        memcpy(gpu->uuid, uuid, sizeof gpu->uuid);
        gpu->next = gpus;
        gpus = gpu;
    }
    return gpu;
}

static struct party *party_of(struct tenant *tenant, struct gpu *gpu, int64_t now)
{
    for (struct contender *each = gpu->contest.contenders; each; each = each->next)
        if (((struct party *)each)->tenant == tenant)
            return (struct party *)each;
    struct party *party = malloc(sizeof *party);
    if (party) {
        *party = (struct party){.tenant = tenant, .gpu = gpu};
        contest_join(&gpu->contest, &party->contender, now);
    }
    return party;
}

static void join_new_gpus(struct seat *seat, int64_t now)
{
    const struct account_turns *turns = &seat->client->account->turns;
    for (uint64_t count = smaller(turns->gpu_count, TURNS_GPU_LIMIT); seat->party_count < count;) {
        struct gpu *gpu = gpu_with(turns->gpus[seat->party_count].uuid);
        struct party *party = gpu ? party_of(seat->client->tenant, gpu, now) : NULL;
        if (!party)
            return;
        party->seats++;
        seat->parties[seat->party_count++] = party;
    }
}

static void seat_client(struct client *client)
{
    struct seat *seat = calloc(1, sizeof *seat);
    if (!seat)
        return;
    seat->bell = turns_bell_open(client->account);
    if (!seat->bell)
        log_warn("worker %d runs without taking turns: %s; raise the server's `ulimit -u` and -n",
                 client->worker, strerror(errno));
    seat->next = seats;
    client->seat = seats = seat;
}

static void discard_seat(struct seat *seat)
{
    for (unsigned i = 0; i < seat->party_count; i++) {
        struct party *party = seat->parties[i];
        if (--party->seats == 0) {
            contest_leave(&party->gpu->contest, &party->contender);
            free(party);
        }
    }
    if (seat->bell)
        turns_bell_close(seat->bell);
    free(seat);
}

static void set_free(struct account_turns *turns)
{
    if (turns->heard || turns->ruled) {
        turns->heard = turns->ruled = false;
        turns_stir(&turns->orders);
    }
}

static void match_seats_to_clients(void)
{
    bool several = has_several_tenants();
    for (struct seat *seat = seats; seat; seat = seat->next)
        seat->client = NULL;
    for (struct client *client = clients_first(); client; client = client->next) {
        if (!takes_turns(client))
            continue;
        if (several && !client->seat)
            seat_client(client);
        if (client->seat)
            client->seat->client = client;
        if (!client->seat || !client->seat->bell)
            set_free(&client->account->turns); // an earlier manager may have ruled it
    }
    for (struct seat **link = &seats, *seat; (seat = *link);) {
        if (seat->client) {
            link = &seat->next;
        } else {
            *link = seat->next;
            discard_seat(seat);
        }
    }
}

static void charge(struct gpu *gpu, int64_t now)
{
    contest_charge(&gpu->contest, now);
    for (struct contender *each = gpu->contest.contenders; each; each = each->next) {
        struct tenant *tenant = ((struct party *)each)->tenant;
        tenant->gpu_ns += (uint64_t)each->charged;
        each->charged = 0;
        each->share = (unsigned)larger(tenant->allowance.share, 1);
        each->waits = each->busy = false;
    }
}

static void hear(struct seat *seat, int64_t now)
{
    const struct account_turns *turns = &seat->client->account->turns;
    join_new_gpus(seat, now);
    uint32_t pulse = turns->worker_pulse;
    if (pulse != seat->pulse)
        seat->last_sign = now;
    seat->pulse = pulse;
    for (unsigned i = 0; now - seat->last_sign < SILENCE_LIMIT_NS && i < seat->party_count; i++) {
        uint32_t demand = turns->gpus[i].demand;
        seat->parties[i]->contender.waits |= (demand & DEMAND_WAITS) != 0;
        seat->parties[i]->contender.busy |= (demand & DEMAND_BUSY) != 0;
    }
}

static bool change(_Atomic uint32_t *word, uint32_t value)
{
    return *word != value && atomic_exchange(word, value) != value;
}

static void tell(const struct seat *seat)
{
    struct account_turns *turns = &seat->client->account->turns;
    bool changed = false;
    bool ruled = false;
    for (unsigned i = 0; i < seat->party_count; i++) {
        enum gate gate = seat->parties[i]->contender.gate;
        changed |= change(&turns->gpus[i].gate, gate);
        ruled |= gate != GATE_FREE;
    }
    ruled |= smaller(turns->gpu_count, TURNS_GPU_LIMIT) > seat->party_count; // added just now
    turns->manager_pulse++;
    change(&turns->heard, true);
    if (change(&turns->ruled, ruled) || changed)
        turns_stir(&turns->orders);
}

static void decide(int64_t now)
{
    deadline = NEVER;
    for (struct gpu **link = &gpus, *gpu; (gpu = *link);) {
        if (gpu->contest.contenders) {
            deadline = (int64_t)smaller(deadline, contest_decide(&gpu->contest, now));
            link = &gpu->next;
        } else {
            *link = gpu->next;
            free(gpu);
        }
    }
}

void turns_watch(struct watch *watch)
{
    static bool has_begun; // clients that were taken over need no event to be seated
    watch_descriptor(watch, turns_bells_descriptor());
    watch_until(watch, has_begun ? deadline : 0);
    has_begun = true;
}

void turns_serve(const struct watch *watch)
{
    if (watch_fired(watch, turns_bells_descriptor()))
        turns_bells_hush();
    int64_t now = clock_ns();
    for (struct gpu *gpu = gpus; gpu; gpu = gpu->next)
        charge(gpu, now);
    match_seats_to_clients();
    for (struct seat *seat = seats; seat; seat = seat->next)
        if (seat->bell)
            hear(seat, now);
    decide(now);
    for (struct seat *seat = seats; seat; seat = seat->next)
        if (seat->bell)
            tell(seat);
}

void turns_close(void)
{
    for (struct client *client = clients_first(); client; client = client->next)
        if (takes_turns(client))
            set_free(&client->account->turns);
}
