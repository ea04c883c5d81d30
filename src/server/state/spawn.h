// Starting a worker's process.
#pragma once
#include <stdbool.h>
#include <sys/types.h>

// Sets the limits and the environment that workers inherit from this process.
// Only client's gateways get the token.
void spawn_prepare(bool for_upstream);

// What a worker gets besides its socket.
struct inheritance {
    int roster; // each file may be -1
    int account;
    int ledger;
    int doorbell;
    int log;             // in place of the server's standard error
    const char *devices; // its CUDA_VISIBLE_DEVICES; null or empty to keep the server's
};

// Returns the process, and the manager's end of its socket in `channel`; or -1 with errno set.
pid_t spawn_worker(const char *const *arguments, const struct inheritance *inheritance,
                   int *channel);
