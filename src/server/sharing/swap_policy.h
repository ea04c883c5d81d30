// Who gives up memory for a client that lacks room, and when.
#pragma once
#include "server/sharing/swap_space.h"

// One GPU, and how much more must be free on it.
struct want {
    const struct client *client;
    const uint8_t *uuid;
    uint64_t bytes;
};

// The client's figures for the GPU, or null if it does not use it.
struct swap_gpu *swap_gpu_of(const struct client *client, const uint8_t uuid[SWAP_UUID_BYTES]);

static inline bool wants_room(const struct client *client)
{
    return client->swap.request & 1;
}

// Null unless its latest request is for that GPU.
const struct swap_gpu *wanted_gpu(const struct client *client, const uint8_t uuid[SWAP_UUID_BYTES]);

// False if it has no such want. `index` is below SWAP_GPU_LIMIT.
bool want_of(const struct client *client, unsigned index, struct want *want);

// In the order in which they go.
enum readiness {
    READY_IDLE,
    READY_WAITING, // it is waiting for room itself
    READY_TURN_OVER,
    NOT_YET,
    UNWILLING, // it has just refused
};

enum readiness readiness_of(const struct client *client, const struct want *want, int64_t now);

// Whether it is wholly on the GPU, and those that wait cannot yet have it swapped out.
bool has_its_turn(const struct client *client, int64_t now);

// What the other clients have on the GPU that can move.
struct supply {
    uint64_t movable;
    uint64_t willing;
    uint64_t ready;
    uint64_t largest; // the most that one of them has, with what is swapped out
};

struct supply supply_for(const struct want *want, int64_t now);

// The next that is ready and has not been given an order, or null.
struct client *next_to_leave(const struct want *want, int64_t now);

// A request has been met, by bringing back so much in that time.
void swap_policy_note_return(uint64_t bytes, int64_t ns);

// A client that was swapped out as idle wants to come back.
void swap_policy_note_request(struct client *client, bool is_too_soon, int64_t now);
