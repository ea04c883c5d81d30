// What a tenant's processes take of the server's machine, by its ledger.
#pragma once
#include "protocol/account.h"

struct host_usage {
    uint64_t pinned;
    uint64_t memory; // with what is pinned
    uint64_t threads;
};

void host_usage_add(struct host_usage *sum, const struct ledger_slot *slot);
struct host_usage host_usage_of(const struct ledger *ledger);

enum host_lack {
    HOST_LACKS_NOTHING,
    HOST_LACKS_PINNED,
    HOST_LACKS_MEMORY,
};

// Which of this process's tenant's limits forbids so many more bytes to be pinned.
enum host_lack host_lack_for(uint64_t bytes);
