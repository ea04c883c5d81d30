// The tenants that have or have had a client, each with what the config file allows it.
#pragma once
#include "net/auth/handover.h"
#include "protocol/account.h"
#include "server/state/child_log.h"
#include "server/state/listener.h"

#define DEVICE_LIST_BYTES 2048
#define DEFAULT_SHARE 1
#define DEFAULT_WEIGHT_BYTES (32 * GIB)
#define SHARE_LIMIT 10000

// Zero is no limit. A reload changes these in place.
struct allowance {
    uint64_t gpu_memory;
    uint64_t pinned_memory;
    uint64_t host_memory;
    uint64_t cache;   // zero is no cache
    uint64_t weights; // likewise
    unsigned threads;
    unsigned clients;
    unsigned share;                  // from 1 to SHARE_LIMIT
    bool is_operator;                // it may see and act on other tenants
    char devices[DEVICE_LIST_BYTES]; // NVML's indices or UUIDs, with commas; empty for all
};

// How a tenant, a token or a client stands with its quota.
struct quota_standing {
    bool is_known;
    bool is_ended;
    uint64_t limit;     // as last seen
    uint64_t tolerated; // what it held when its limit was lowered; this only falls
    int64_t lowered;    // by clock_ns
    int64_t over_since; // zero while it fits
    uint64_t held;      // a client's, by the last sample in which it was not suspended
};

// Never freed.
struct tenant {
    struct tenant *next;
    char name[TENANT_BYTES];
    struct allowance allowance;
    struct ledger *ledger; // its workers can write to it
    int ledger_file;
    struct child_log log;
    uint32_t user; // that its confined workers run as; zero to keep the server's
    bool slot_is_taken[LEDGER_SLOTS];
    uint64_t admitted; // CUDA clients, since this manager started
    uint64_t refused;
    struct quota_standing quota;
    uint64_t tolerated_bytes, tolerated_threads; // on the host: its limits, or what it had before
    bool was_over_host_limit;                    // when it was last measured
    uint64_t gpu_ns; // charged for turns, so only while a GPU was contested
    uint64_t suspensions;
    uint64_t room_wait_ns, swapped_in, swapped_out;
};

// A tenant is refused more at a limit on the host, and its processes are ended past this.
static inline uint64_t with_slack(uint64_t limit)
{
    return limit + limit / 8;
}

struct tenant *tenants_first(void);

// Reads the config file, unless `path` is null. It keeps both pointers.
bool tenants_open(const char *path, const struct listener *listeners, size_t listener_count,
                  struct problem *problem);

// Call it before the first tenant is added.
void tenants_set_defaults(uint64_t cache_bytes);

// A failure changes nothing.
bool tenants_reload(struct problem *problem);

// This and the next two add the tenant if it is new, and return NULL with errno set if they cannot.
struct tenant *tenant_named(const char *name);

// Fills in whether the client is an operator.
struct tenant *tenant_of(struct origin *origin);

// Those of the config file in turn, or else that of the server's own user.
struct tenant *tenant_expected(size_t turn);

// Until this is called, a tenant's ledger is the one that the last manager left.
void tenants_end_takeover(void);

// For a number that a client chose, so that it cannot aim at another tenant's. Never zero.
uint64_t strong_hash(const char *tenant, uint64_t number);
