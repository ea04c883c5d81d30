#include "protocol/host_usage.h"

#define LARGEST_CLAIM ((uint64_t)1 << 48) // so that no sum overflows

void host_usage_add(struct host_usage *sum, const struct ledger_slot *slot)
{
    uint64_t pinned = min_u64(slot->pinned, LARGEST_CLAIM);
    sum->pinned += pinned;
    sum->memory += pinned + min_u64(slot->files + slot->heap + slot->gateway_heap, LARGEST_CLAIM);
    sum->threads += (uint64_t)slot->threads + slot->gateway_threads;
}

struct host_usage host_usage_of(const struct ledger *ledger)
{
    struct host_usage sum = {0};
    for (size_t i = 0; i < min_u64(max_u64(ledger->slots_used, 1), LEDGER_SLOTS); i++)
        host_usage_add(&sum, &ledger->slots[i]);
    return sum;
}

enum host_lack host_lack_for(uint64_t bytes)
{
    uint64_t pinned_limit = own_ledger->pinned_limit, memory_limit = own_ledger->host_limit;
    struct host_usage used = host_usage_of(own_ledger);
    bytes = min_u64(bytes, LARGEST_CLAIM);
    if (pinned_limit && used.pinned + bytes > pinned_limit)
        return HOST_LACKS_PINNED;
    return memory_limit && used.memory + bytes > memory_limit ? HOST_LACKS_MEMORY
                                                              : HOST_LACKS_NOTHING;
}
