// Asks workers to give up their GPU memory and to take it back. Nothing here blocks.
#pragma once
#include "server/state/clients.h"
#include "server/state/loop.h"

enum activity {
    ACTIVITY_RUNNING,
    ACTIVITY_IDLE,    // no call for a second or more
    ACTIVITY_SWAPPED, // in part or wholly
    ACTIVITY_SUSPENDING,
    ACTIVITY_SUSPENDED,
    ACTIVITY_WAITING_FOR_ROOM,
    ACTIVITY_RESUMING,
};

struct suspension_view {
    enum activity activity;
    bool is_suspended;        // its contexts are off the GPU
    bool held;                // its calls wait until it is told to resume
    int64_t idle_ns;          // since its last call; zero during one
    uint64_t saved_bytes;     // of GPU memory, now kept on the host
    const char *blocker;      // null, or why it cannot be suspended, as in "it has an open capture"
    const char *swap_blocker; // the same for swapping
};

struct suspension_view suspension_view(const struct client *client);

// "running", "idle", "swapped", "suspending", "suspended", "waiting for room" or "resuming".
const char *activity_name(enum activity activity);

// ORDER_SUSPEND, ORDER_HOLD (`suspend --hold`) or ORDER_RESUME. Returns a serial.
uint32_t suspension_ask(struct client *client, enum suspension_order order);

enum suspension_outcome {
    SUSPENSION_PENDING,
    SUSPENSION_DONE,
    SUSPENSION_REFUSED, // `reason` says why, in the form of a blocker
};

// While any is pending the manager's loop turns often, so ask on each turn. A resume stays pending
// for as long as the client waits for room, and a worker need never answer: set a limit.
enum suspension_outcome suspension_outcome(const struct client *client, uint32_t serial,
                                           const char **reason);

bool suspension_is_possible(const struct client *client);
bool suspension_is_under_way(void);

// Clients that make no call for `idle_ns` are suspended; zero is never.
void suspension_open(int64_t idle_ns);
void suspension_step(void);
