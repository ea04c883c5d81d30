// The tenants that have or have had a client, each with what the config file allows it.
#pragma once
#include "access/handover.h"
#include "wire/account.h"

#define DEVICE_LIST_BYTES 2048
#define DEFAULT_SHARE 1
#define SHARE_LIMIT 10000

// Zero is no limit. A reload changes these in place.
struct allowance {
    uint64_t gpu_memory;
    uint64_t pinned_memory;
    unsigned clients;
    unsigned share;                  // from 1 to SHARE_LIMIT
    bool is_operator;                // it may see and act on other tenants
    char devices[DEVICE_LIST_BYTES]; // NVML's indices or UUIDs, with commas; empty for all
};

// Never freed.
struct tenant {
    struct tenant *next;
    char name[TENANT_BYTES];
    struct allowance allowance;
    struct ledger *ledger; // its workers can write to it
    uint64_t admitted;     // CUDA clients, since this manager started
    uint64_t refused;
};

struct tenant *tenants_first(void);
