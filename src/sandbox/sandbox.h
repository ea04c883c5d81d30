// Takes from a worker or a gateway all the rights that it does not need. docs/security.md has the
// reasons.
#pragma once
#include "base/log.h"
#include "protocol/account.h"

// Does nothing unless the terms ask for it. Call it before any thread starts. The libraries, of
// which either may be null, are loaded first, so that a later dlopen of the same name needs no
// file. After a failure the process is partly confined, and may only refuse its client.
bool confine(const struct account_terms *terms, const char *cuda, const char *nvml,
             struct problem *problem);

// The path by which this worker can open the driver again, or a library beside it. It differs if
// the tenant may not pass through the folders above.
const char *sandbox_path_to(const char *cuda);

// Removes the driver's shared memory files, as its exit handlers would have, and counts its cache.
void sandbox_leave(void);
