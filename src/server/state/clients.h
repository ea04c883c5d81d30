// The CUDA and NVML workers that have a client, those that an earlier manager started included.
#pragma once
#include "server/state/swap_standing.h"
#include "server/state/tenants.h"

// What a worker is taken to need until it has been measured.
#define WORKER_THREADS 8
#define WORKER_BYTES (16 * MIB)

// Freed when its worker has ended, which happens only between two turns of the manager's loop. So
// keep `worker` or a field here, and no pointer, from one turn to the next.
struct client {
    struct client *next;
    pid_t worker; // also its ID for `culvert ps` and the like
    enum service service;
    struct origin origin;
    struct tenant *tenant;
    struct account *account; // its worker can write to it
    unsigned ledger_slot;
    int64_t suspension_asked; // by clock_ns
    uint64_t gpu_limit;       // its own, from `run --memory`; zero is none
    uint64_t job;
    int64_t started;                 // in seconds since 1970
    char devices[DEVICE_LIST_BYTES]; // as its worker's CUDA_VISIBLE_DEVICES; empty for all
    struct quota_standing quota;
    struct quota_standing token_quota; // kept by the oldest client of a token
    struct member *member;             // for compute shares
    struct process_usage host;         // with its gateway, as last measured
    struct swap_standing swap;
    bool was_suspended; // when the metrics last looked
};

// An account has these from the start, since its client may allocate before the manager's next
// step.
extern uint64_t swap_size;
extern uint64_t swap_server;

struct client *clients_first(void);
struct client *client_find(pid_t worker);

#define CLIENT_NAME_BYTES 200
void name_client(const struct origin *origin, char name[CLIENT_NAME_BYTES]);

// Called for each client that is no longer listed, just before it is freed.
extern void (*on_client_end)(const struct client *client);

// The CUDA clients of one tenant, or of all if it is null.
size_t clients_count(const struct tenant *tenant);

// Its worker may not have noticed yet.
bool client_has_ended(const struct client *client);

// Whether the client came with the same token as `origin`, and that has a limit.
bool client_shares_limit(const struct client *client, const struct origin *origin);

struct confinement {
    bool is_wanted;
    struct state state; // where tenants' caches go; its folder may be empty
};

void clients_open(const struct confinement *confinement);

// For one of the tenant's processes, with the cache that it uses, if any.
struct account_terms terms_for(const struct tenant *tenant, const enum cache_kind *cache);

// Finds the workers that the last manager left running.
void clients_take_over(void (*adopt_worker)(struct client *client));

// A record goes through these three. It is made before its worker starts, and is listed once that
// has a client. NULL with errno set on failure; the caller closes `account_file`.
struct client *client_prepare(struct tenant *tenant, enum service service, int *account_file);
void client_begin(struct client *client, const struct origin *origin, const struct hello *hello);
void client_forget(struct client *client);
