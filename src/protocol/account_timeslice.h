// Turns on a contested GPU, as a manager and a worker share them. All zeros lets the worker run.
#pragma once
#include "os/futex_counter.h"

#define TIMESLICE_GPU_LIMIT 64 // for one worker
#define TIMESLICE_UUID_BYTES 16

enum gate {
    GATE_CLOSED, // ask before a launch
    GATE_OPEN,   // it is this tenant's turn: launch at a pace, and report
    GATE_FREE,   // no other tenant wants the GPU
};

enum demand {
    DEMAND_WAITS = 1, // a launch stands at the closed gate
    DEMAND_BUSY = 2,  // work has yet to drain
};

struct timeslice_gpu {
    uint8_t uuid[TIMESLICE_UUID_BYTES]; // written before `gpu_count` takes it in
    _Atomic uint32_t gate;              // from the manager
    _Atomic uint32_t demand;            // from the worker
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
