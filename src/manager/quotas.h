// Holds tenants, tokens and clients to their GPU memory by NVML's figures, whatever their workers
// claim.
#pragma once
#include "manager/watch.h"

// One for each tenant and each client.
struct quota_standing {
    bool is_known;
    bool is_ended;
    uint64_t limit;     // as last seen
    uint64_t tolerated; // what it held when its limit was lowered; this only falls
    int64_t lowered;    // by clock_ns
    int64_t over_since; // zero while it fits
    uint64_t held;      // a client's, by the last sample in which it was not suspended
};

void quotas_watch(struct watch *watch);

// Call it after gpus_serve.
void quotas_serve(void);
