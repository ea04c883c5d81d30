#include "server/sharing/swap_policy.h"

#define TURN_PER_SWITCH 10 // so that switching takes under a tenth of the time
#define SHORTEST_TURN_NS (250 * NS_PER_MS)
#define LONGEST_TURN_NS (30 * NS_PER_S)
#define WEIGHT_RATIO_LIMIT 16
#define LEAST_PATIENCE_NS (20 * NS_PER_MS)
#define MOST_PATIENCE_NS (2 * NS_PER_S)
#define TELLING_BYTES (64 * MIB) // a smaller return says little of the bus

static double bytes_per_ns = 20;

struct swap_gpu *swap_gpu_of(const struct client *client, const uint8_t uuid[SWAP_UUID_BYTES])
{
    for (struct swap_gpu *gpu = client->account->swap.gpus;
         gpu < client->account->swap.gpus + SWAP_GPU_LIMIT; gpu++)
        if (gpu->size && memcmp(gpu->uuid, uuid, SWAP_UUID_BYTES) == 0)
            return gpu;
    return NULL;
}

const struct swap_gpu *wanted_gpu(const struct client *client, const uint8_t uuid[SWAP_UUID_BYTES])
{
    const struct account_swap *swap = &client->account->swap;
    const struct swap_gpu *gpu = swap_gpu_of(client, uuid);
    return gpu && swap->wanted_gpus >> (gpu - swap->gpus) & 1 ? gpu : NULL;
}

bool want_of(const struct client *client, unsigned index, struct want *want)
{
    const struct account_swap *swap = &client->account->swap;
    *want = (struct want){client, swap->gpus[index].uuid,
                          min_u64(swap->gpus[index].shortfall, LARGEST_FIGURE)};
    return wants_room(client) && swap->wanted_gpus >> index & 1;
}

static bool is_idle(const struct client *client, int64_t now)
{
    const struct account_swap *swap = &client->account->swap;
    return !wants_room(client) && !swap->uses_open &&
           swap->last_use < now - (int64_t)max_u64(client->swap.patience_ns, LEAST_PATIENCE_NS);
}

static bool contends(const struct client *client, const uint8_t *uuid, int64_t now)
{
    return !is_idle(client, now) && swap_gpu_of(client, uuid);
}

// A tenant's share is divided among its clients, so that more of them bring it no more time.
static double weight_of(const struct client *client, const uint8_t *uuid, int64_t now)
{
    unsigned clients = 1;
    for (const struct client *at = clients_first(); at; at = at->next)
        clients += at != client && at->tenant == client->tenant && contends(at, uuid, now);
    return (double)max_u64(client->tenant->allowance.share, 1) / clients;
}

// The lightest contender's turn pays for the switch, and the others' are longer by their weights.
static bool turn_is_over(const struct client *client, const struct want *want, int64_t now)
{
    uint64_t least = min_u64(
        max_u64((uint64_t)(TURN_PER_SWITCH * (double)want->bytes / bytes_per_ns), SHORTEST_TURN_NS),
        LONGEST_TURN_NS);
    double past = (double)(now - client->swap.turn_began) / (double)least;
    if (past < 1 || past >= WEIGHT_RATIO_LIMIT)
        return past >= 1;
    double own = weight_of(client, want->uuid, now);
    for (const struct client *at = clients_first(); at; at = at->next)
        if (wants_room(at) && at->tenant != client->tenant && swap_gpu_of(at, want->uuid) &&
            past < own / weight_of(at, want->uuid, now))
            return false;
    return true;
}

enum readiness readiness_of(const struct client *client, const struct want *want, int64_t now)
{
    const struct swap_standing *standing = &client->swap;
    if (now < standing->refuses_until)
        return standing->was_idle ? NOT_YET : UNWILLING;
    if (standing->is_leaving || standing->granted_at ||
        client->account->suspension.state == STATE_SUSPENDING)
        return NOT_YET;
    if (wants_room(client))
        return READY_WAITING;
    // Part of it has gone, so it cannot be running.
    if (is_idle(client, now) || swapped_bytes(&client->account->swap))
        return READY_IDLE;
    return turn_is_over(client, want, now) ? READY_TURN_OVER : NOT_YET;
}

bool has_its_turn(const struct client *client, int64_t now)
{
    if (swapped_bytes(&client->account->swap))
        return false;
    for (const struct client *at = clients_first(); at; at = at->next) {
        struct want want;
        for (unsigned i = 0; at != client && wants_room(at) && i < SWAP_GPU_LIMIT; i++)
            if (want_of(at, i, &want) && swap_gpu_of(client, want.uuid) &&
                (now < client->swap.refuses_until || !turn_is_over(client, &want, now)))
                return true;
    }
    return false;
}

static uint64_t movable_for(const struct client *client, const struct want *want)
{
    const struct swap_gpu *gpu = client == want->client ? NULL : swap_gpu_of(client, want->uuid);
    return gpu ? min_u64(gpu->movable, LARGEST_FIGURE) : 0;
}

struct supply supply_for(const struct want *want, int64_t now)
{
    struct supply supply = {0};
    for (const struct client *client = clients_first(); client; client = client->next) {
        uint64_t bytes = movable_for(client, want);
        enum readiness readiness = bytes ? readiness_of(client, want, now) : UNWILLING;
        const struct swap_gpu *gpu =
            client == want->client ? NULL : swap_gpu_of(client, want->uuid);
        supply.largest =
            max_u64(supply.largest, gpu ? bytes + min_u64(gpu->swapped, LARGEST_FIGURE) : 0);
        supply.movable += bytes;
        supply.willing += readiness < UNWILLING ? bytes : 0;
        supply.ready += readiness < NOT_YET ? bytes : 0;
    }
    return supply;
}

// Of the waiting, the one that has longest to wait goes first.
static int64_t rank_within(const struct client *client, enum readiness readiness)
{
    return readiness == READY_IDLE      ? client->account->swap.last_use
           : readiness == READY_WAITING ? -client->swap.asked_at
                                        : client->swap.turn_began;
}

struct client *next_to_leave(const struct want *want, int64_t now)
{
    struct client *best = NULL;
    enum readiness best_readiness = NOT_YET;
    for (struct client *client = clients_first(); client; client = client->next) {
        enum readiness readiness =
            movable_for(client, want) ? readiness_of(client, want, now) : NOT_YET;
        if (readiness < best_readiness ||
            (best && readiness == best_readiness &&
             rank_within(client, readiness) < rank_within(best, readiness))) {
            best = client;
            best_readiness = readiness;
        }
    }
    return best;
}

void swap_policy_note_return(uint64_t bytes, int64_t ns)
{
    double rate = (double)bytes / (double)max_u64(ns, 1);
    if (bytes >= TELLING_BYTES && rate > 0.1 && rate < 1000)
        bytes_per_ns = 2 / (1 / bytes_per_ns + 1 / rate);
}

// A pause that is over before the switch is, was no reason for one.
void swap_policy_note_request(struct client *client, bool is_too_soon, int64_t now)
{
    uint64_t pause = sub_sat(now, client->account->swap.last_use);
    client->swap.patience_ns =
        is_too_soon ? (int64_t)min_u64(2 * pause, MOST_PATIENCE_NS) : client->swap.patience_ns / 2;
}
