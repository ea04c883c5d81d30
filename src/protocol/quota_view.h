// The quotas as the worker that reads them stands under them.
#pragma once
#include "protocol/account.h"

static inline bool gpu_is_limited(void)
{
    return own_ledger->gpu_limit || own_account->memory.gpu_limit ||
           own_account->memory.token_limit;
}

struct tenant_holdings {
    uint64_t gpu;       // with what is promised
    uint64_t token_gpu; // the part of that which this worker's token holds, if it has a limit
};

static inline struct tenant_holdings tenant_holdings(void)
{
    struct tenant_holdings sum = {0};
    size_t count = max_u64(own_ledger->slots_used, own_account->terms.ledger_slot + 1ULL);
    uint64_t token = own_ledger->slot_tokens[own_account->terms.ledger_slot];
    for (size_t i = 0; i < min_u64(count, LEDGER_SLOTS); i++) {
        uint64_t held = own_ledger->slots[i].promised;
        held += own_ledger->slots[i].gpu;
        sum.gpu += held;
        sum.token_gpu += token && own_ledger->slot_tokens[i] == token ? held : 0;
    }
    return sum;
}

// Shrinks a GPU's total and free memory to the limits, for a program that holds `own` bytes.
static inline void show_gpu_limits(uint64_t own, uint64_t *total, uint64_t *available)
{
    uint64_t tenants = own_ledger->gpu_limit;
    uint64_t clients = own_account->memory.gpu_limit;
    uint64_t tokens = own_account->memory.token_limit;
    if (tenants) {
        *total = min_u64(*total, tenants);
        *available = min_u64(*available, sub_sat(tenants, tenant_holdings().gpu));
    }
    if (tokens) {
        *total = min_u64(*total, tokens);
        *available = min_u64(*available, sub_sat(tokens, tenant_holdings().token_gpu));
    }
    if (clients) {
        *total = min_u64(*total, clients);
        *available = min_u64(*available, sub_sat(clients, own));
    }
}
