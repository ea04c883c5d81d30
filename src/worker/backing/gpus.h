// What each GPU allows, and how to get room on it.
#pragma once
#include "protocol/account.h"
#include "worker/objects/lifetimes.h"

struct backing_gpu {
    CUmemAllocationProp properties; // that make memory as much like cuMemAlloc's as can be
    uint64_t piece_bytes;
    bool can_back;
    struct swap_gpu *figures;
};

// Null if there is no such device.
const struct backing_gpu *backing_gpu(CUdevice device);

// Zero until one has been asked for.
extern _Atomic int backing_gpu_count;

static inline bool swap_is_on(void)
{
    return own_account->swap.size;
}

// Whether new memory on that device is to be made of pieces.
bool backs_memory_on(CUdevice device);

// How the policy that swaps gets this thread room. Null until there is a client.
struct room_source {
    // Waits until `bytes` are free, or so many more than are now. False if that is refused.
    bool (*await)(CUdevice device, uint64_t bytes, bool beyond_free);
    // Has the figures about other clients brought up to date. False if there is no manager.
    bool (*ask)(void);
};

extern const struct room_source *room_source;

static inline bool can_claim(void)
{
    return swap_is_on() && room_source;
}

// False unless the current context is on that device.
bool read_free(CUdevice device, uint64_t *available);

// What other clients could free for this one.
uint64_t reclaimable_on(CUdevice device);

// Shared memory never moves. Refuses so much more of it if another client could then not come back.
CUresult check_sharing(CUdevice device, uint64_t bytes);
