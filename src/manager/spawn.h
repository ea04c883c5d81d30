// Starting a worker's process.
#pragma once
#include <stdbool.h>
#include <sys/types.h>

// Sets the limits and the environment that workers inherit from this process.
// Only near gateways get the token.
void spawn_prepare(bool for_upstream);

// Returns the process, and the manager's end of its socket in `channel`; or -1 with errno set.
// The worker gets `roster` too, unless that is -1.
pid_t spawn_worker(const char *const *arguments, int roster, int *channel);
