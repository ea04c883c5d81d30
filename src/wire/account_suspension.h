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

enum obstacle {
    OBSTACLE_NONE,
    OBSTACLE_OLD_DRIVER,
    OBSTACLE_NO_CONTEXT,
    OBSTACLE_FAULT,
    OBSTACLE_IPC_MEMORY,
    OBSTACLE_IPC_EVENT,
    OBSTACLE_SHARED_HANDLE,
    OBSTACLE_SHARED_POOL,
    OBSTACLE_MULTICAST,
    OBSTACLE_MANAGED,
    OBSTACLE_CAPTURE,
    OBSTACLE_CALL,
    OBSTACLE_WORK,
    OBSTACLE_HOST_MEMORY,
    OBSTACLE_NO_NVML,
    OBSTACLE_DRIVER_REFUSED,
    OBSTACLE_COUNT
};

struct account_suspension {
    // The manager writes the first two, raises `ticket` and rings the bell.
    _Atomic uint32_t order;
    _Atomic uint64_t host_room; // how much host memory a suspension may take
    _Atomic uint32_t ticket;
    _Atomic uint32_t bell; // a futex

    // The worker writes the rest.
    _Atomic uint32_t refusal;  // an obstacle, for the ticket that was answered last
    _Atomic uint32_t answered; // that ticket
    _Atomic int64_t answered_at;
    _Atomic uint32_t state;
    _Atomic uint32_t held;
    _Atomic uint32_t obstacle;      // what it knows of without an attempt
    _Atomic uint32_t waiting_calls; // being served
    _Atomic int64_t last_call;      // when it ended, to a tick of the kernel's clock
    _Atomic uint64_t saved_bytes;
    // While it waits for room: NVML's UUID of a GPU that has too little, and how much it needs.
    char crowded_gpu[SUSPENSION_UUID_BYTES];
    _Atomic uint64_t needed_bytes;
};

static inline void suspension_ring(struct account_suspension *shared)
{
    shared->bell++;
    syscall(SYS_futex, &shared->bell, FUTEX_WAKE, 1, NULL, NULL, 0);
}
