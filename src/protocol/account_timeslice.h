// Turns on a contested GPU, as a manager and a worker share them. All zeros lets the worker run.
#pragma once
#include "base/clock.h"
#include "os/futex_counter.h"

#define TIMESLICE_GPU_LIMIT 64 // for one worker
#define TIMESLICE_UUID_BYTES 16

enum gate {
    GATE_CLOSED, // ask before a launch
    GATE_OPEN,   // it is this tenant's turn: launch at a pace, and report
    GATE_FREE,   // no other tenant wants the GPU, or the driver's time slices give each its share
    GATE_SHARED, // launch at a pace beside the others, and report only the load
};

enum demand {
    DEMAND_WAITS = 1,  // a launch stands at the closed gate
    DEMAND_BUSY = 2,   // work has yet to drain
    DEMAND_RECENT = 4, // it has launched lately
};

// The driver runs each context that has work for about this long, one after another.
#define DRIVER_SLICE_NS (2500 * NS_PER_US)

// A context's load is the part of the time for which it wants the GPU. This is all of it.
#define FULL_LOAD 1000

struct timeslice_gpu {
    uint8_t uuid[TIMESLICE_UUID_BYTES]; // written before `gpu_count` takes it in

    // From the manager.
    _Atomic uint32_t gate;
    _Atomic uint32_t rivals; // the busy contexts of others, whose slices its work may wait for

    // From the worker.
    _Atomic uint32_t demand;
    _Atomic uint32_t contexts;
    _Atomic uint32_t load; // of them all together
};

struct account_timeslice {
    _Atomic uint32_t ruled; // if zero, every gate counts as free
    _Atomic uint32_t heard; // a manager listens to `reports`, and will rule on a GPU that is added

    // Each side stirs the other's counter after a change.
    struct futex_counter orders;
    struct futex_counter reports;

    // Each side keeps its own rising while the other depends on it.
    alignas(CACHE_LINE) _Atomic uint32_t manager_pulse;
    _Atomic uint32_t worker_pulse;

    _Atomic uint32_t gpu_count;
    struct timeslice_gpu gpus[TIMESLICE_GPU_LIMIT];
};
