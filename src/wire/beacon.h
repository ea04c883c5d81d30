// A counter in shared memory that one thread raises and others wait for.
#pragma once
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "base/numbers.h"

// A waiter sets `asleep` and then reads `value`; the owner writes `value` and then reads `asleep`.
// Both pairs are sequentially consistent, so one of them sees the other and no wake-up is lost.
struct beacon {
    alignas(CACHE_LINE) _Atomic uint64_t value;
    // The futex word. It is odd while anyone sleeps, and each wake-up adds one, so a waiter that
    // was about to sleep never finds the value it left there again.
    _Atomic uint32_t asleep;
    _Atomic int32_t core; // one more than the core from which it was last raised; only a hint
};

struct patience {
    int64_t spin_ns;         // how long to poll before sleeping
    bool (*peer_gone)(void); // asked ten times a second during sleep; null to sleep for good
    bool gives_way; // the waiter is culvert's own thread, so it keeps off the raiser's core
    bool (*called_away)(void); // asked every few microseconds of polling, which it ends if true
};

void beacon_wake(struct beacon *beacon);

static inline uint64_t beacon_read(const struct beacon *beacon)
{
    return atomic_load_explicit(&beacon->value, memory_order_acquire);
}

static inline void beacon_raise(struct beacon *beacon, uint64_t value)
{
    atomic_store_explicit(&beacon->core, sched_getcpu() + 1, memory_order_relaxed);
    atomic_exchange(&beacon->value, value);
    if (atomic_load(&beacon->asleep) & 1)
        beacon_wake(beacon);
}

// Waits until the value is at least `wanted`; false if the peer went away. While it polls it
// prefetches two lines at `needed_next`, if not null, so that the cache misses overlap.
bool beacon_await(struct beacon *beacon, uint64_t wanted, const struct patience *patience,
                  const void *needed_next);

// Its two halves. Each returns whether the value has come; a sleep may also end early.
bool beacon_poll(const struct beacon *beacon, uint64_t wanted, const struct patience *patience,
                 const void *needed_next);
bool beacon_sleep(struct beacon *beacon, uint64_t wanted, int64_t longest_ns);

// Whether polling pays in this process: CULVERT_SPIN, or else whether there are cores to spare.
bool spinning_pays(void);
