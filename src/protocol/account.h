// What a manager and one worker share. It is a file, so that a later manager can take it over.
// The worker can write all of it, so the manager trusts none of it, not even what it put there.
#pragma once
#include <limits.h>

#include "protocol/account_suspension.h"
#include "protocol/account_swap.h"
#include "protocol/account_timeslice.h"
#include "protocol/ipc_sockets.h"

// Where a worker finds the files. It closes them once they are mapped.
#define WORKER_ACCOUNT_FD 5
#define WORKER_LEDGER_FD 6
#define WORKER_DOORBELL_FD 7 // a pipe that wakes the manager; it stays open

#define ACCOUNT_VERSION 3 // raise it with any change to these layouts
#define ACCOUNT_TENANT_BYTES 64
#define LEDGER_SLOTS 4096 // the most workers that one tenant can have

// What one worker holds, in bytes.
struct ledger_slot {
    _Atomic uint64_t gpu;    // the manager corrects it by a sample that was begun after `changed`
    _Atomic uint64_t pinned; // the host memory that its client asked for, modules included
    _Atomic uint64_t first_export; // the number of its first IPC handle; see struct export_entry
    _Atomic uint64_t promised;     // GPU memory that the driver is about to take
    _Atomic int64_t changed;       // by clock_ns; NEVER during a call that may change `gpu`

    _Atomic uint64_t files;   // that a gateway has made for it, and that no call has taken yet
    _Atomic uint64_t heap;    // its private memory, as it or the manager last measured
    _Atomic uint32_t threads; // likewise

    // The manager measures these.
    _Atomic uint32_t gateway_threads;
    _Atomic uint64_t gateway_heap;
};

struct account_memory {
    _Atomic uint64_t gpu_limit;     // this client's own, set before its hello; zero is none
    _Atomic uint64_t program_holds; // for an NVML worker with a limit: its program's GPU memory
    _Atomic uint64_t token_limit;   // for all the clients of its token together; zero is none
};

// The IPC handles that a tenant's workers have exported, as keyed digests. Only workers use them.
// A digest has one set, where it replaces an ended worker's entry or else the oldest. The chance
// that any of the latest 150,000 has been replaced is below one in a thousand.
#define EXPORT_SETS 16384
#define EXPORT_WAYS 32

struct export_entry {
    _Atomic uint64_t stamp; // its number times LEDGER_SLOTS, plus its worker's slot; zero if empty
    _Atomic uint64_t digest;
};

struct ledger_exports {
    _Atomic uint64_t key;
    _Atomic uint64_t count;
    struct export_entry sets[EXPORT_SETS][EXPORT_WAYS];
};

// Written before the worker starts.
struct account_terms {
    uint32_t version;
    uint32_t ledger_slot;
    char tenant[ACCOUNT_TENANT_BYTES];
    uint32_t confined;
    uint32_t is_gateway; // so it needs no driver
    uint32_t user;       // the tenant's own user and group id; zero to keep the server's
    // The tenant's own, for the driver's compile cache or a gateway's modules; may be empty. Only
    // the server's user can pass through the folders above it.
    char cache_folder[PATH_MAX];
};

struct account {
    struct account_terms terms;
    _Atomic uint32_t is_ending; // its client has gone; freeing the GPU can take a while yet
    alignas(CACHE_LINE) struct account_memory memory;
    alignas(CACHE_LINE) struct account_timeslice turns;
    alignas(CACHE_LINE) struct account_suspension suspension;
    alignas(CACHE_LINE) struct account_swap swap;
    struct account_introduction introduction;
};

enum cache_kind {
    CACHE_MODULES,
    CACHE_COMPILED,
    CACHE_KINDS
};

// What all the workers of one tenant share. The manager zeroes a slot when its worker has ended.
struct ledger {
    _Atomic uint64_t gpu_limit; // zero is none; a reload changes these
    _Atomic uint64_t pinned_limit;
    _Atomic uint64_t host_limit;
    _Atomic uint64_t thread_limit;
    _Atomic uint64_t cache_limit;                // for each kind; here zero is no cache
    _Atomic uint64_t cache_bytes[CACHE_KINDS];   // zero until they have been counted
    _Atomic uint64_t weight_limit, weight_bytes; // likewise, for weights beside the modules
    _Atomic uint32_t slots_used; // one more than the highest that was ever given out
    struct ledger_slot slots[LEDGER_SLOTS];
    struct ledger_exports exports;
    _Atomic uint64_t slot_tokens[LEDGER_SLOTS]; // equal for the clients of one token with a limit
};

// A worker's own. Never null: without a manager's files they are private, and set no limit.
extern struct account *own_account;
extern struct ledger *own_ledger;

// Call it first of all. False if the files are there but cannot be used.
bool own_account_open(void);

// For a gateway, which has no account. It closes the file.
bool own_ledger_open(int file);

// Has the manager look at the account.
void doorbell_ring(void);
