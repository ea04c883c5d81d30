// What a manager answers to an inquiry: a header, and then rows of GPUs, tenants and clients.
// Memory is in bytes, and a limit of zero is none.
#pragma once
#include <stdbool.h>

#include "base/log.h"
#include "base/numbers.h"
#include "protocol/inquiry.h"

#define ANSWER_GPU_LIMIT 32
#define ANSWER_ROW_LIMIT 65536 // of tenants, and of clients
#define UNMEASURED UINT64_MAX
#define UNLIMITED_SLOTS UINT32_MAX

enum answer_flags {
    ANSWER_DRAINING = 1,
    ANSWER_SHOWS_ALL = 2 // the inquirer is an operator
};

// What a new client of the inquirer would find.
struct room {
    uint64_t gpu_memory; // on the best GPU that it may use, within its quota; or UNMEASURED
    uint32_t gpus;       // that it may use, as far as NVML shows them
    uint32_t slots;      // for clients; or UNLIMITED_SLOTS
};

struct gpu_row {
    uint32_t index;
    int32_t utilisation; // in percent; negative if unknown
    uint64_t total;
    uint64_t used;
    char uuid[96];
    char name[96];
};

struct usage {
    uint64_t gpu;      // as the workers count it
    uint64_t measured; // GPU memory as NVML shows it; or UNMEASURED
    uint64_t gpu_limit;
    uint64_t swapped;   // the part of `gpu` that is on the host
    uint64_t waited_ns; // for room on a GPU
    uint64_t pinned;
    uint64_t pinned_limit;
    uint64_t host; // all its memory on the server's machine
    uint64_t host_limit;
    uint64_t threads;
    uint64_t thread_limit;
};

struct tenant_row {
    char name[64];
    struct usage usage;
    uint64_t module_cache;
    uint64_t compile_cache;
    uint64_t weight_cache;
    uint64_t cache_limit; // for each of the first two
    uint32_t clients;     // of CUDA
    uint32_t client_limit;
    uint32_t suspended;
    uint32_t share;
};

struct client_row {
    uint32_t id;
    uint32_t pid; // on the client's own machine; zero if unknown
    char tenant[64];
    char command[16];
    char address[64];   // empty for a local client
    struct usage usage; // the limits are its tenant's, or its own if that is lower
    uint64_t saved;     // GPU memory that a suspension keeps on the host
    uint64_t movable;   // on the GPU, and can be swapped out
    uint64_t shared;    // on the GPU for good, since other processes may use it
    uint64_t age_s;
    uint64_t idle_s;
    uint32_t gpus; // a bit for the index of each on which it has memory, or else that it may use
    uint32_t share;
    char state[32];
    char blocker[128];      // why it cannot be suspended; empty if nothing is known to prevent that
    char swap_blocker[128]; // the same for swapping
};

struct answer {
    uint32_t version;
    uint32_t flags;
    uint32_t gpu_count;
    uint32_t tenant_count;
    uint32_t client_count;
    uint32_t unused;
    struct room room;
    uint64_t swap_size, swap_used;
    char refusal[456]; // the cause and the remedy; empty on success
};

static inline struct gpu_row *answer_gpus(const struct answer *answer)
{
    return (struct gpu_row *)(answer + 1);
}

static inline struct tenant_row *answer_tenants(const struct answer *answer)
{
    return (struct tenant_row *)(answer_gpus(answer) + answer->gpu_count);
}

static inline struct client_row *answer_clients(const struct answer *answer)
{
    return (struct client_row *)(answer_tenants(answer) + answer->tenant_count);
}

// What is on the GPU and cannot be swapped out, the shared memory among it.
static inline uint64_t fixed_bytes(const struct client_row *client)
{
    return max_u64(sub_sat(client->usage.gpu, client->usage.swapped + client->movable),
                   client->shared);
}

// With its rows.
size_t answer_size(const struct answer *answer);

// Reads the answer that follows a welcome, and ends each of its strings. The caller frees it. NULL
// for a refusal too.
struct answer *answer_receive(int socket, struct problem *problem);

// Asks the server at `address`, or if that is NULL the one that greeting_connect finds.
struct answer *inquire(const char *address, enum verb verb, uint32_t client,
                       struct problem *problem);
