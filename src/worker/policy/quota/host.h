// The tenant's limits on the server's machine: memory and threads.
#pragma once
#include "worker/objects/lifetimes.h"

enum host_use {
    HOST_SET_ASIDE,  // for a mapping that is about to be made
    HOST_REGISTERED, // mostly the same pages as are mapped, so the larger of the two counts
    HOST_MODULES,
    HOST_USES
};

// A refusal is explained to the client. Both also take in what the client has mapped by now.
CUresult host_charge(enum host_use use, uint64_t bytes);
void host_refund(enum host_use use, uint64_t bytes);

CUresult host_may_pin(uint64_t size, bool is_optional);

// For calls that make the driver take host memory of its own.
CUresult quota_check_host(void);

// Tells the client how many channels it may have, now that it has so many. Returns how many more
// its tenant's limit allows, which is negative past the limit.
int64_t host_offer_channels(unsigned count);
