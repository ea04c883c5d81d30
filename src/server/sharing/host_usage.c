#include "server/sharing/host_usage.h"

#include <inttypes.h>

#include "server/sharing/swap_space.h"
#include "server/state/workers.h"

#define PERIOD_NS NS_PER_S
#define URGENT_PERIOD_NS (100 * NS_PER_MS) // while a tenant is near a limit
#define FRESH_NS (50 * NS_PER_MS)

static int64_t measured_at;
static int64_t next_measurement;

// A remote client's memory files are all mapped once in its gateway, and some twice in its worker.
static struct process_usage measure(const struct client *client)
{
    struct ledger_slot *slot = &client->tenant->ledger->slots[client->ledger_slot];
    uint64_t swap_before = swap_held_by(client);
    struct process_usage worker = process_usage_of(client->worker);
    worker.private_bytes =
        sub_sat(worker.private_bytes, max_u64(swap_before, swap_held_by(client)));
    struct process_usage gateway = client->origin.gateway ? process_usage_of(client->origin.gateway)
                                                          : (struct process_usage){0};
    slot->heap = worker.private_bytes;
    slot->threads = (uint32_t)worker.threads;
    slot->gateway_heap = gateway.private_bytes;
    slot->gateway_threads = (uint32_t)gateway.threads;
    return (struct process_usage){
        worker.private_bytes + gateway.private_bytes,
        max_u64(gateway.shared_bytes, worker.shared_bytes / (client->origin.gateway ? 2 : 1)),
        worker.threads + gateway.threads};
}

static uint64_t bytes_of(const struct client *client)
{
    return client->host.private_bytes + client->host.shared_bytes;
}

static bool passes(uint64_t used, uint64_t limit)
{
    return limit && used > limit;
}

// Returns whether the tenant is near a limit. One measurement may catch memory that is on its way
// out, so it takes two to end a client.
static bool judge(struct tenant *tenant)
{
    const struct allowance *allowed = &tenant->allowance;
    struct client *largest = NULL, *busiest = NULL;
    uint64_t bytes = 0, threads = 0;
    for (struct client *at = clients_first(); at; at = at->next) {
        if (at->tenant != tenant)
            continue;
        bytes += bytes_of(at);
        threads += at->host.threads;
        largest = !largest || bytes_of(at) > bytes_of(largest) ? at : largest;
        busiest = !busiest || at->host.threads > busiest->host.threads ? at : busiest;
    }
    // A limit that a reload has lowered spares what is held already.
    tenant->tolerated_bytes =
        max_u64(min_u64(tenant->tolerated_bytes, bytes), allowed->host_memory);
    tenant->tolerated_threads =
        max_u64(min_u64(tenant->tolerated_threads, threads), allowed->threads);
    bool has_too_much = allowed->host_memory && passes(bytes, with_slack(tenant->tolerated_bytes));
    bool has_too_many =
        allowed->threads && passes(threads, with_slack(tenant->tolerated_threads) + WORKER_THREADS);
    if (has_too_much && tenant->was_over_host_limit)
        client_end(largest,
                   "its tenant has %" PRIu64
                   " MiB of the server's memory, and `host_memory` allows %" PRIu64 " MiB",
                   bytes / MIB, allowed->host_memory / MIB);
    else if (has_too_many && tenant->was_over_host_limit)
        client_end(busiest, "its tenant has %" PRIu64 " threads, and `threads` allows %u", threads,
                   allowed->threads);
    tenant->was_over_host_limit = has_too_much || has_too_many;
    return passes(bytes, allowed->host_memory / 4 * 3) || tenant->was_over_host_limit;
}

void host_usage_refresh(void)
{
    if (clock_ns() - measured_at < FRESH_NS)
        return;
    for (struct client *client = clients_first(); client; client = client->next)
        client->host = measure(client);
    bool is_urgent = false;
    for (struct tenant *tenant = tenants_first(); tenant; tenant = tenant->next)
        is_urgent |= judge(tenant);
    measured_at = clock_ns();
    next_measurement = measured_at + (is_urgent ? URGENT_PERIOD_NS : PERIOD_NS);
}

void host_usage_step(void)
{
    if (manager_is_private || !clients_first())
        return;
    if (clock_ns() >= next_measurement)
        host_usage_refresh();
    loop_wake_by(next_measurement);
}
