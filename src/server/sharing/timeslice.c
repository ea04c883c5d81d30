#include "server/sharing/timeslice.h"

#include <errno.h>
#include <stdlib.h>

#include "base/log.h"
#include "os/futex_fd.h"
#include "server/sharing/timeslice_policy.h"
#include "server/state/clients.h"
#include "server/state/loop.h"

#define REST_US 200       // so that no worker can keep the manager spinning
#define CONTEXT_LIMIT 256 // of one worker, so that no sum of their claims overflows
// Then a worker counts as stopped, and its demand as none.
#define SILENCE_LIMIT_NS (250 * NS_PER_MS)

struct gpu {
    struct gpu *next;
    uint8_t uuid[TIMESLICE_UUID_BYTES];
    struct contest contest;
};

// One tenant on one GPU.
struct party {
    struct contender contender; // first, so that each points to the other
    struct tenant *tenant;
    struct gpu *gpu;
    unsigned members;
};

// One worker, from when a second tenant is first present.
struct member {
    struct member *next;
    struct client *client; // null unless it was found in this turn of the loop
    struct futex_watch *watch;
    uint64_t reports_seen;
    uint32_t pulse;
    int64_t last_sign;
    unsigned party_count;
    struct party *parties[TIMESLICE_GPU_LIMIT]; // in the order of the account's GPUs
};

static struct gpu *gpus;
static struct member *members;
static struct event *reported;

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

static struct gpu *gpu_with(const uint8_t uuid[TIMESLICE_UUID_BYTES])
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

static void join_new_gpus(struct member *member, int64_t now)
{
    const struct account_timeslice *turns = &member->client->account->turns;
    for (uint64_t count = min_u64(turns->gpu_count, TIMESLICE_GPU_LIMIT);
         member->party_count < count;) {
        struct gpu *gpu = gpu_with(turns->gpus[member->party_count].uuid);
        struct party *party = gpu ? party_of(member->client->tenant, gpu, now) : NULL;
        if (!party)
            return;
        party->members++;
        member->parties[member->party_count++] = party;
    }
}

static void add_member(struct client *client)
{
    struct member *member = calloc(1, sizeof *member);
    if (!member)
        return;
    member->watch =
        futex_watch_start(&client->account->turns.reports, &member->reports_seen, REST_US);
    if (!member->watch)
        log_warn("worker %d runs without taking turns: %s; raise the server's `ulimit -u` and -n",
                 client->worker, strerror(errno));
    member->next = members;
    client->member = members = member;
}

static void discard_member(struct member *member)
{
    for (unsigned i = 0; i < member->party_count; i++) {
        struct party *party = member->parties[i];
        if (--party->members == 0) {
            contest_leave(&party->gpu->contest, &party->contender);
            free(party);
        }
    }
    if (member->watch)
        futex_watch_stop(member->watch);
    free(member);
}

static void set_free(struct account_timeslice *turns)
{
    if (turns->heard || turns->ruled) {
        turns->heard = turns->ruled = false;
        counter_bump(&turns->orders);
    }
}

static void match_members_to_clients(void)
{
    bool several = has_several_tenants();
    for (struct member *member = members; member; member = member->next)
        member->client = NULL;
    for (struct client *client = clients_first(); client; client = client->next) {
        if (!takes_turns(client))
            continue;
        if (several && !client->member)
            add_member(client);
        if (client->member)
            client->member->client = client;
        if (!client->member || !client->member->watch)
            set_free(&client->account->turns); // an earlier manager may have ruled it
    }
    for (struct member **link = &members, *member; (member = *link);) {
        if (member->client) {
            link = &member->next;
        } else {
            *link = member->next;
            discard_member(member);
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
        each->share = (unsigned)max_u64(tenant->allowance.share, 1);
        each->waits = each->busy = each->has_launched = false;
        each->contexts = each->load = 0;
    }
}

static void hear(struct member *member, int64_t now)
{
    const struct account_timeslice *turns = &member->client->account->turns;
    member->reports_seen = counter_read(&turns->reports);
    join_new_gpus(member, now);
    uint32_t pulse = turns->worker_pulse;
    if (pulse != member->pulse)
        member->last_sign = now;
    member->pulse = pulse;
    bool is_silent = now - member->last_sign >= SILENCE_LIMIT_NS;
    for (unsigned i = 0; i < member->party_count; i++) {
        const struct timeslice_gpu *gpu = &turns->gpus[i];
        struct contender *contender = &member->parties[i]->contender;
        uint32_t demand = is_silent ? 0 : gpu->demand;
        contender->waits |= (demand & DEMAND_WAITS) != 0;
        contender->busy |= (demand & DEMAND_BUSY) != 0;
        contender->has_launched |= (demand & DEMAND_RECENT) != 0;
        contender->contexts += (unsigned)min_u64(gpu->contexts, CONTEXT_LIMIT);
        contender->load +=
            is_silent ? 0 : (unsigned)min_u64(gpu->load, (uint64_t)CONTEXT_LIMIT * FULL_LOAD);
    }
}

static bool change(_Atomic uint32_t *word, uint32_t value)
{
    return *word != value && atomic_exchange(word, value) != value;
}

static void tell(const struct member *member)
{
    struct account_timeslice *turns = &member->client->account->turns;
    bool changed = false;
    bool ruled = false;
    for (unsigned i = 0; i < member->party_count; i++) {
        enum gate gate = member->parties[i]->contender.gate;
        changed |= change(&turns->gpus[i].gate, gate);
        change(&turns->gpus[i].rivals, member->parties[i]->contender.rivals);
        ruled |= gate != GATE_FREE;
    }
    ruled |= min_u64(turns->gpu_count, TIMESLICE_GPU_LIMIT) > member->party_count; // added just now
    turns->manager_pulse++;
    change(&turns->heard, true);
    if (change(&turns->ruled, ruled) || changed)
        counter_bump(&turns->orders);
}

static void decide(int64_t now)
{
    for (struct gpu **link = &gpus, *gpu; (gpu = *link);) {
        if (gpu->contest.contenders) {
            loop_wake_by(contest_decide(&gpu->contest, now));
            link = &gpu->next;
        } else {
            *link = gpu->next;
            free(gpu);
        }
    }
}

static void clear_reports(int descriptor, short events, void *unused)
{
    (void)descriptor, (void)events, (void)unused;
    futex_fd_clear();
}

void timeslice_step(void)
{
    int64_t now = clock_ns();
    for (struct gpu *gpu = gpus; gpu; gpu = gpu->next)
        charge(gpu, now);
    match_members_to_clients();
    for (struct member *member = members; member; member = member->next)
        if (member->watch)
            hear(member, now);
    decide(now);
    for (struct member *member = members; member; member = member->next)
        if (member->watch)
            tell(member);
    if (!reported && futex_fd() >= 0)
        reported = loop_watch(futex_fd(), clear_reports, NULL);
    futex_fd_arm();
}

void timeslice_close(void)
{
    for (struct client *client = clients_first(); client; client = client->next)
        if (takes_turns(client))
            set_free(&client->account->turns);
}
