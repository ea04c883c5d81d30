// A block with one view at addresses of its own stands in for the memory of cuMemAlloc, of a pool
// or of an IPC handle. These need the blocks' lock, unless they say otherwise.
#pragma once
#include "protocol/ipc_sockets.h"
#include "worker/backing/blocks.h"

// The driver packs anything up to this size into shared granules, and keeps it.
#define SMALL_ALLOCATION_BYTES MIB

struct pool {
    struct pool *next;
    CUmemoryPool handle; // null once it is destroyed
    CUdevice device;
    uint64_t reserved, used; // besides what the driver has in it
    uint64_t most_reserved, most_used;
    uint64_t release_threshold;
};

struct allocation {
    struct view view;
    uint64_t size;     // as asked for
    CUcontext context; // with which it ends; null for a pool's
    struct pool *pool;
    bool is_synchronous;

    uint64_t secret[IPC_SECRET_WORDS]; // of its IPC handle
    unsigned opens;                    // of one that was imported

    // Once it is freed in a stream.
    bool is_retired;
    struct allocation *next_retired;
    CUevent unused_after; // null if nothing can be using it
    CUcontext event_context;
    unsigned long long stream_id;
    bool awaits_idle; // no event could be had
};

extern _Atomic size_t retired_count;

CUresult allocation_create(struct allocation **made, CUdevice device, uint64_t size);

// Gives addresses to a block, whose reference it takes over whatever the result.
CUresult allocation_adopt(struct allocation **made, struct block *block, CUdevice device,
                          uint64_t size);
void allocation_destroy(struct allocation *allocation);

// The live one whose view holds the address, or null.
struct allocation *allocation_at(uint64_t address);

// It must have an event, or be marked to await an idle client.
void allocation_retire(struct allocation *allocation);

// A retired one of the pool that work in the stream may use at once, or null.
struct allocation *allocation_revive(struct pool *pool, uint64_t size,
                                     unsigned long long stream_id);

// Destroys retired ones that nothing uses, while their pool has more than `kept` reserved. With a
// null pool: of all pools, by their thresholds.
void retired_release(const struct pool *pool, uint64_t kept);

// Needs no lock. Destroys them all, and returns whether there were any. It waits for their events,
// unless all work is known to be done.
bool retired_release_all(bool is_idle);

// These need no lock either.
void allocations_add_device(CUdevice device);
void allocations_forget_context(CUcontext context);
