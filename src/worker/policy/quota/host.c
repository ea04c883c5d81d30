#include "worker/policy/quota/host.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>

#include "base/clock.h"
#include "os/process.h"
#include "protocol/channel.h"
#include "protocol/host_usage.h"
#include "protocol/layout.h"
#include "worker/core/address_space.h"
#include "worker/core/status.h"

#define GATEWAY_THREADS 6
#define MEASURING_PERIOD_NS (20 * NS_PER_MS)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // guards the uses, and orders their sums
static uint64_t uses[HOST_USES];

static struct ledger_slot *own_slot(void)
{
    return &own_ledger->slots[own_account->terms.ledger_slot];
}

static void measure(bool at_once)
{
    static _Atomic int64_t due;
    if (!at_once && clock_ns() < due)
        return;
    struct process_usage usage = process_usage_of(0);
    own_slot()->heap =
        sub_sat(usage.private_bytes, min_u64(own_account->swap.host_used, own_account->swap.size));
    own_slot()->threads = (uint32_t)usage.threads;
    due = clock_ns() + MEASURING_PERIOD_NS;
}

// The worker's stderr is the client's.
static CUresult refuse(enum host_lack lack)
{
    static _Atomic uint64_t blamed;
    bool is_pinned = lack == HOST_LACKS_PINNED;
    struct host_usage used = host_usage_of(own_ledger);
    uint64_t limit = is_pinned ? own_ledger->pinned_limit : own_ledger->host_limit;
    if (atomic_exchange(&blamed, limit) != limit)
        fprintf(stderr,
                "culvert: warn: out of memory: tenant %.*s has a %s memory quota of %" PRIu64
                " MiB, with %" PRIu64 " MiB in use; free some, or ask the operator to raise `%s`\n",
                ACCOUNT_TENANT_BYTES, own_account->terms.tenant, is_pinned ? "pinned" : "host",
                round_up(limit, MIB) / MIB,
                round_up(is_pinned ? used.pinned : used.memory, MIB) / MIB,
                is_pinned ? "pinned" : "host_memory");
    return CUDA_ERROR_OUT_OF_MEMORY;
}

// Returns whether the charge has grown.
static bool change(enum host_use use, uint64_t growth)
{
    pthread_mutex_lock(&lock);
    uses[use] += growth;
    uint64_t sum =
        max_u64(address_space_client_bytes() + uses[HOST_SET_ASIDE], uses[HOST_REGISTERED]) +
        uses[HOST_MODULES];
    bool has_grown = atomic_exchange(&own_slot()->pinned, sum) < sum;
    pthread_mutex_unlock(&lock);
    return has_grown;
}

// It is charged before it is judged, so two workers cannot both take the last of a limit.
CUresult host_charge(enum host_use use, uint64_t bytes)
{
    if (bytes > USER_ADDRESS_LIMIT)
        return CUDA_ERROR_INVALID_VALUE;
    measure(false);
    enum host_lack lack = change(use, bytes) ? host_lack_for(0) : HOST_LACKS_NOTHING;
    if (!lack)
        return CUDA_SUCCESS;
    host_refund(use, bytes);
    return refuse(lack);
}

void host_refund(enum host_use use, uint64_t bytes)
{
    change(use, -bytes);
}

// What the program can do without leaves most of the quota to it.
CUresult host_may_pin(uint64_t size, bool is_optional)
{
    enum host_lack lack = host_lack_for(is_optional ? mul_sat(size, 4) : size);
    return !lack ? CUDA_SUCCESS : is_optional ? CUDA_ERROR_OUT_OF_MEMORY : refuse(lack);
}

CUresult quota_check_host(void)
{
    uint64_t limit = own_ledger->host_limit;
    if (!limit || serving.is_deferred)
        return CUDA_SUCCESS;
    measure(false);
    if (host_usage_of(own_ledger).memory > limit) // it may have freed some just now
        measure(true);
    return host_usage_of(own_ledger).memory > limit ? refuse(HOST_LACKS_MEMORY) : CUDA_SUCCESS;
}

int64_t host_offer_channels(unsigned count)
{
    uint64_t limit = own_ledger->thread_limit;
    measure(true);
    uint32_t gateways = own_slot()->gateway_threads; // it too has one for each channel
    if (gateways && gateways < count + GATEWAY_THREADS)
        own_slot()->gateway_threads = count + GATEWAY_THREADS;
    int64_t spare = limit
                        ? (int64_t)(limit - host_usage_of(own_ledger).threads) / (gateways ? 2 : 1)
                        : CHANNEL_LIMIT;
    status->channel_limit =
        (uint32_t)min_u64(max_u64(count + (spare > 0 ? (uint64_t)spare : 0), 1), CHANNEL_LIMIT);
    return spare;
}
