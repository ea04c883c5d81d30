// The pool of workers that have started the driver ahead of their clients. Each is confined as one
// tenant, and serves no other.
#pragma once
#include "server/state/loop.h"
#include "server/state/workers.h"

#define WARM_LIMIT 64

void warm_open(unsigned size);
void warm_close(void);
void warm_step(void);

// Ends a warm worker, for a client that has no room to come back. False if none is ending.
bool warm_give_way(void);

// Call for every CUDA client, since even one that gets a cold worker delays the refill.
// Returns whether a warm worker took the client. It must have `devices`, unless that is null.
bool warm_assign(int socket, const struct hello *hello, const struct origin *origin,
                 struct tenant *tenant, const char *devices);
