#include "server/sharing/quotas.h"

#include <inttypes.h>

#include "base/log.h"
#include "server/state/clients.h"
#include "server/state/gpus.h"

#define PERIOD_NS (250 * NS_PER_MS)
// A worker finds some costs only by trying, and then gives the memory back.
#define GRACE_NS (2 * NS_PER_S)
// For code that the driver loads on first use, which a worker cannot give back.
#define SLACK_BYTES (64 * MIB)

static int64_t next_sample;
static int64_t judged; // the sample's time
static bool has_begun;

static bool is_limited(const struct client *client)
{
    return client->service == SERVICE_CUDA && (client->gpu_limit || client->origin.token_memory ||
                                               client->tenant->allowance.gpu_memory);
}

// What a tenant held before a reload, or under an earlier manager, was within the limit of its day.
static void note_limit(struct tenant *tenant)
{
    struct quota_standing *standing = &tenant->quota;
    uint64_t limit = tenant->allowance.gpu_memory;
    if (limit != standing->limit && (standing->is_known || !has_begun)) {
        standing->tolerated =
            standing->limit ? max_u64(standing->limit, standing->tolerated) : UINT64_MAX;
        standing->lowered = clock_ns();
        next_sample = 0;
    }
    standing->limit = limit;
    standing->is_known = true;
}

// The worker may lack NVML, or be idle while the driver frees its pools. A suspended client keeps
// its charge, so that there is room for it to resume.
static void read_figure(struct client *client)
{
    struct ledger_slot *slot = &client->tenant->ledger->slots[client->ledger_slot];
    bool is_suspended = client->account->suspension.state;
    uint64_t measured = gpus_held(client->worker) + swapped_bytes(&client->account->swap);
    uint64_t claimed = slot->gpu;
    if (is_suspended && !client->quota.held) // since before it had a limit
        client->quota.held = max_u64(claimed, client->account->suspension.saved_bytes);
    client->quota.held = is_suspended ? max_u64(client->quota.held, measured) : measured;
    if (!is_suspended && slot->changed < judged && gpus_lists(client->worker))
        atomic_compare_exchange_strong(&slot->gpu, &claimed, measured);
}

static bool has_overstayed(struct quota_standing *standing, uint64_t held, uint64_t ceiling)
{
    if (held <= ceiling || held - ceiling <= SLACK_BYTES)
        standing->over_since = 0;
    else if (!standing->over_since)
        standing->over_since = judged;
    return standing->over_since && judged - standing->over_since >= GRACE_NS;
}

static uint64_t in_use_by(const struct client *client)
{
    return client->quota.is_ended ? 0 : gpus_held(client->worker);
}

static void judge_client(struct client *client)
{
    uint64_t held = in_use_by(client);
    if (!client->gpu_limit || !has_overstayed(&client->quota, held, client->gpu_limit))
        return;
    client->quota.is_ended = true;
    client_end(client,
               "NVML shows it with %" PRIu64 " MiB of GPU memory, over its own limit of %" PRIu64
               " MiB",
               held / MIB, client->gpu_limit / MIB);
}

// The newest whose end is enough, or else the largest. With `token`, only among that one's clients.
static struct client *choose_victim(const struct tenant *tenant, const struct origin *token,
                                    uint64_t excess)
{
    struct client *victim = NULL;
    uint64_t best = 0;
    for (struct client *client = clients_first(); client; client = client->next) {
        bool may_go = client->tenant == tenant && (!token || client_shares_limit(client, token));
        uint64_t relief = may_go ? min_u64(in_use_by(client), excess) : 0;
        if (relief > best || (victim && relief == best && client->started > victim->started)) {
            victim = client;
            best = relief;
        }
    }
    return victim;
}

static void judge_token(struct client *oldest)
{
    const struct origin *token = &oldest->origin;
    uint64_t limit = token->token_memory;
    uint64_t held = 0;
    bool is_older = true;
    for (const struct client *client = clients_first(); client; client = client->next) {
        is_older &= client != oldest;
        if (!client_shares_limit(client, token) || client->service != SERVICE_CUDA)
            continue;
        if (is_older)
            return;
        held += in_use_by(client);
    }
    if (!has_overstayed(&oldest->token_quota, held, limit))
        return;
    for (struct client *victim;
         held > limit && (victim = choose_victim(oldest->tenant, token, held - limit));) {
        client_end(victim,
                   "NVML shows its token with %" PRIu64
                   " MiB of GPU memory, over the limit of %" PRIu64 " MiB",
                   held / MIB, limit / MIB);
        held -= in_use_by(victim);
        victim->quota.is_ended = true;
    }
    oldest->token_quota.over_since = 0;
}

static void judge_tenant(struct tenant *tenant)
{
    struct quota_standing *standing = &tenant->quota;
    uint64_t held = 0;
    uint64_t with_suspended = 0;
    for (const struct client *client = clients_first(); client; client = client->next) {
        if (client->tenant == tenant) {
            held += in_use_by(client);
            with_suspended += client->quota.held;
        }
    }
    // Calls that the old limit let through may still be under way.
    if (judged - standing->lowered >= GRACE_NS && !gpus_survey()->has_gaps)
        standing->tolerated = min_u64(standing->tolerated, with_suspended);
    uint64_t ceiling = max_u64(standing->limit, standing->tolerated);
    if (!has_overstayed(standing, held, ceiling))
        return;
    for (struct client *victim;
         held > ceiling && (victim = choose_victim(tenant, NULL, held - ceiling));) {
        client_end(victim,
                   "NVML shows its tenant with %" PRIu64
                   " MiB of GPU memory, over the quota of %" PRIu64 " MiB",
                   held / MIB, standing->limit / MIB);
        held -= in_use_by(victim);
        victim->quota.is_ended = true;
    }
    standing->over_since = 0;
}

// Its own limit is on its program's CUDA worker.
static void inform_monitor(struct client *monitor)
{
    uint64_t held = 0;
    for (const struct client *client = clients_first(); client; client = client->next)
        if (client->tenant == monitor->tenant && client->origin.pid == monitor->origin.pid)
            held += client->tenant->ledger->slots[client->ledger_slot].gpu;
    monitor->account->memory.program_holds = held;
}

static void judge(const struct survey *survey)
{
    judged = survey->taken;
    for (struct client *client = clients_first(); client; client = client->next) {
        if (client->service != SERVICE_CUDA && client->gpu_limit)
            inform_monitor(client);
        if (!is_limited(client))
            continue;
        if (survey->sight == SIGHT_BLIND)
            log_once(LOG_WARN, "%s, so only the workers enforce memory quotas; %s",
                     survey->count ? "NVML cannot see the workers" : "NVML is missing",
                     survey->count ? "run the server in the host's pid namespace (--pid=host)"
                                   : "install libnvidia-ml.so.1");
        if (!survey->has_gaps)
            read_figure(client);
        judge_client(client);
        if (client->origin.token_memory)
            judge_token(client);
    }
    for (struct tenant *tenant = tenants_first(); tenant; tenant = tenant->next)
        if (tenant->quota.limit)
            judge_tenant(tenant);
}

void quotas_step(void)
{
    int64_t now = clock_ns();
    bool is_needed = false;
    for (const struct client *client = clients_first(); client && !is_needed; client = client->next)
        is_needed = is_limited(client);
    for (struct tenant *tenant = tenants_first(); tenant; tenant = tenant->next) {
        note_limit(tenant);
        if (!is_needed)
            tenant->quota.tolerated = 0;
    }
    has_begun = true;
    if (is_needed && gpus_survey()->taken != judged)
        judge(gpus_survey());
    if (is_needed && now >= next_sample) {
        gpus_sampled_since(now);
        next_sample = now + PERIOD_NS;
    }
    loop_wake_by(is_needed ? next_sample : NEVER);
}
