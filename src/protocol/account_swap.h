// Swapping, as a manager and a worker share it. Sizes are in bytes, and times by clock_ns.
#pragma once
#include <stdatomic.h>
#include <stdbool.h>

#include "base/clock.h"
#include "base/numbers.h"

#define SWAP_GPU_LIMIT 32
#define SWAP_UUID_BYTES 16
#define FRAME_BYTES (2 * MIB) // the unit of GPU memory, and of its copies on the host
#define PIECE_FRAME_LIMIT 64
#define SWAP_PULSE_NS (250 * NS_PER_MS)

// The most that moves as one. It takes the bus a few milliseconds, and is a small part of the GPU.
static inline uint64_t piece_bytes_for(uint64_t gpu_size)
{
    return min_u64(max_u64(gpu_size / FRAME_BYTES / 64, 1), PIECE_FRAME_LIMIT) * FRAME_BYTES;
}

struct swap_gpu {
    // From the worker.
    uint8_t uuid[SWAP_UUID_BYTES]; // written before `size`
    _Atomic uint64_t size;         // zero until the worker uses this GPU
    _Atomic uint64_t movable;      // on the GPU
    _Atomic uint64_t swapped;      // on the host
    _Atomic uint64_t shared;       // on the GPU for good, since another process may use it
    _Atomic uint64_t needed;       // during a request: how much must be free
    _Atomic uint64_t shortfall;    // and how much of that is not

    // From the manager.
    _Atomic uint64_t ordered;     // with an order: how much more to swap out
    _Atomic uint64_t reclaimable; // from other clients, as far as swap can hold it
    _Atomic uint64_t others_movable, largest_other; // the second with what it has swapped out
    _Atomic uint64_t delivered;                     // by others, for the current request
    _Atomic uint64_t earmarked; // so much of what is free is meant for another client
};

struct account_swap {
    // From the manager, which then rings the suspension's wakeup.
    _Atomic uint64_t size;          // of the server's swap; zero if it has none
    _Atomic int64_t manager_seen;   // every SWAP_PULSE_NS while anything is swapped out or wanted
    _Atomic uint32_t anyone_is_out; // so the worker must notice if the manager goes
    _Atomic uint64_t server;        // the same for all its workers, and for its successor's
    _Atomic uint64_t host_allowed;  // past this, the worker gives up copies that it can spare
    _Atomic uint64_t host_offered;  // more to take ahead of need; the worker then clears this
    _Atomic uint32_t only_if_idle;
    _Atomic uint32_t order;   // a serial
    _Atomic uint32_t granted; // the request that may take room now
    _Atomic uint32_t refused; // the request whose allocation is to fail
    _Atomic uint32_t answer;  // the question for which the figures about others are up to date

    // From the worker, which then rings the doorbell.
    _Atomic uint32_t obeyed;  // the last order
    _Atomic uint32_t refusal; // a blocker, for that one
    _Atomic uint32_t question;
    _Atomic uint32_t request;     // a serial, which is odd while it wants room
    _Atomic uint32_t wanted_gpus; // a bit for each
    _Atomic uint32_t allocates;   // the request is for new memory too, so it may be refused
    _Atomic int64_t measured_at;  // when it began to read the shortfalls
    _Atomic int64_t last_use;     // the end of its last call that was more than a poll
    _Atomic uint32_t uses_open;   // such calls that are being waited for
    _Atomic uint64_t host_used;
    _Atomic uint64_t host_needed; // the part of that which holds the only copy of something
    _Atomic uint64_t waited_ns, bytes_in, bytes_out;

    struct swap_gpu gpus[SWAP_GPU_LIMIT]; // by the worker's ordinals
};

static inline uint64_t swapped_bytes(const struct account_swap *swap)
{
    uint64_t sum = 0;
    for (unsigned i = 0; i < SWAP_GPU_LIMIT; i++)
        sum += min_u64(swap->gpus[i].swapped, TIB);
    return sum;
}

static inline uint64_t movable_bytes(const struct account_swap *swap)
{
    uint64_t sum = 0;
    for (unsigned i = 0; i < SWAP_GPU_LIMIT; i++)
        sum += min_u64(swap->gpus[i].movable, TIB);
    return sum;
}

static inline bool request_is_posted(const struct account_swap *swap)
{
    return swap->request & 1;
}

// The unit in which host memory is offered. Zero until the worker uses a GPU.
static inline uint64_t offer_unit(const struct account_swap *swap)
{
    uint64_t largest = 0;
    for (unsigned i = 0; i < SWAP_GPU_LIMIT; i++)
        largest = max_u64(largest, swap->gpus[i].size);
    return largest ? piece_bytes_for(largest) : 0;
}
