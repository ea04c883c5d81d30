// What a manager and one worker share. It is a file, so that a later manager can take it over.
// The worker can write all of it, so the manager trusts none of it, not even what it put there.
#pragma once
#include <limits.h>

#include "wire/account_exports.h"
#include "wire/account_memory.h"
#include "wire/account_suspension.h"
#include "wire/account_turns.h"

// Where a worker finds the files. It closes them once they are mapped.
#define WORKER_ACCOUNT_FD 5
#define WORKER_LEDGER_FD 6

#define ACCOUNT_VERSION 1
#define ACCOUNT_TENANT_BYTES 64
#define LEDGER_SLOTS 4096 // the most workers that one tenant can have

// Written before the worker starts.
struct account_terms {
    uint32_t version;
    uint32_t ledger_slot;
    char tenant[ACCOUNT_TENANT_BYTES];
    uint32_t confined;
    uint32_t user; // the tenant's own user and group id; zero to keep the server's
    // The tenant's own, for the driver's compile cache; may be empty. Only the server's user can
    // pass through the folders above it.
    char cache_folder[PATH_MAX];
};

struct account {
    struct account_terms terms;
    _Atomic uint32_t is_ending; // its client has gone; freeing the GPU can take a while yet
    alignas(CACHE_LINE) struct account_memory memory;
    alignas(CACHE_LINE) struct account_turns turns;
    alignas(CACHE_LINE) struct account_suspension suspension;
};

// What all the workers of one tenant share. The manager zeroes a slot when its worker has ended.
struct ledger {
    _Atomic uint64_t gpu_limit; // zero is none; a reload changes these
    _Atomic uint64_t pinned_limit;
    _Atomic uint32_t slots_used; // one more than the highest that was ever given out
    struct ledger_slot slots[LEDGER_SLOTS];
    struct ledger_exports exports;
    _Atomic uint64_t slot_tokens[LEDGER_SLOTS]; // equal for the clients of one token with a limit
};
