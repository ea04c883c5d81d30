#include "server/sharing/earmarks.h"

#include "server/sharing/swap_policy.h"

// A restore cannot wait once it has begun, so it has its room kept for it even without swap.
static bool is_taking_room(const struct client *client)
{
    return client->swap.granted_at || client->account->suspension.state == STATE_RESUMING;
}

static void earmark_for_others(const struct client *client)
{
    for (struct swap_gpu *gpu = client->account->swap.gpus;
         gpu < client->account->swap.gpus + SWAP_GPU_LIMIT; gpu++) {
        uint64_t bytes = 0;
        for (const struct client *at = gpu->size ? clients_first() : NULL; at; at = at->next) {
            const struct swap_gpu *wanted =
                at != client && is_taking_room(at) ? wanted_gpu(at, gpu->uuid) : NULL;
            bytes += wanted ? min_u64(wanted->needed, LARGEST_FIGURE) : 0;
        }
        if (gpu->earmarked != bytes)
            gpu->earmarked = bytes;
    }
}

void earmarks_update(void)
{
    static bool was_any = true; // its predecessor may have left some
    bool is_any = false;
    for (const struct client *client = clients_first(); client; client = client->next)
        is_any |= is_taking_room(client);
    for (const struct client *at = is_any || was_any ? clients_first() : NULL; at; at = at->next)
        earmark_for_others(at);
    was_any = is_any;
}
