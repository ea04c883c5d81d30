// Suspension, as a manager and a worker share it. Times are by clock_ns.
#pragma once
#include <linux/futex.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SUSPENSION_GPU_LIMIT 32
#define SUSPENSION_UUID_BYTES 48

enum suspension_order {
    ORDER_SUSPEND = 1,     // until its next call
    ORDER_HOLD,            // until ORDER_RESUME
    ORDER_SUSPEND_IF_IDLE, // gives way to any call
    ORDER_RESUME,
};

enum suspension_state {
    STATE_RUNNING,
    STATE_SUSPENDING,
    STATE_SUSPENDED,
    STATE_WAITING_FOR_ROOM,
    STATE_RESUMING,
};

enum blocker {
    BLOCKER_NONE,
    BLOCKER_OLD_DRIVER,
    BLOCKER_NO_CONTEXT,
    BLOCKER_FAULT,
    BLOCKER_IPC_MEMORY,
    BLOCKER_IPC_EVENT,
    BLOCKER_SHARED_HANDLE,
    BLOCKER_SHARED_POOL,
    BLOCKER_MULTICAST,
    BLOCKER_PROFILER,
    BLOCKER_MANAGED,
    BLOCKER_CAPTURE,
    BLOCKER_CALL,
    BLOCKER_WORK,
    BLOCKER_HOST_MEMORY,
    BLOCKER_NO_NVML,
    BLOCKER_DRIVER_REFUSED,
    BLOCKER_HOST_MAPPING,
    BLOCKER_COUNT
};

struct account_suspension {
    // The manager writes the first two, raises `serial` and rings the wakeup.
    _Atomic uint32_t order;
    _Atomic uint64_t host_room; // how much host memory a suspension may take
    _Atomic uint32_t serial;
    _Atomic uint32_t wakeup; // a futex

    // The worker writes the rest.
    _Atomic uint32_t refusal;  // a blocker, for the serial that was answered last
    _Atomic uint32_t answered; // that serial
    _Atomic int64_t answered_at;
    _Atomic uint32_t state;
    _Atomic uint32_t held;
    _Atomic uint32_t blocker;       // what it knows of without an attempt
    _Atomic uint32_t waiting_calls; // being served
    _Atomic int64_t last_call;      // when it ended, to a tick of the kernel's clock
    _Atomic uint64_t saved_bytes;
    // While it waits for room: NVML's UUID of a GPU that has too little, and how much it needs.
    char crowded_gpu[SUSPENSION_UUID_BYTES];
    _Atomic uint64_t needed_bytes;
};

static inline void suspension_wake(struct account_suspension *shared)
{
    shared->wakeup++;
    syscall(SYS_futex, &shared->wakeup, FUTEX_WAKE, 1, NULL, NULL, 0);
}
