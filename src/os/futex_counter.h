// A counter in shared memory that one thread raises and others wait for.
#pragma once
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "base/numbers.h"

// A waiter sets `asleep` and then reads `value`; the owner writes `value` and then reads `asleep`.
// Both pairs are sequentially consistent, so one of them sees the other and no wake-up is lost.
struct futex_counter {
    alignas(CACHE_LINE) _Atomic uint64_t value;
    // The futex word. It is odd while anyone sleeps, and each wake-up adds one, so a waiter that
    // was about to sleep never finds the value it left there again.
    _Atomic uint32_t asleep;
    _Atomic int32_t core; // one more than the core from which it was last raised; only a hint
};

struct wait_policy {
    int64_t spin_ns;         // how long to poll before sleeping
    bool (*peer_gone)(void); // asked ten times a second during sleep; null to sleep for good
    bool gives_way; // the waiter is culvert's own thread, so it keeps off the raiser's core
    bool (*called_away)(void); // asked every few microseconds of polling, which it ends if true
};

void counter_wake(struct futex_counter *counter);

static inline uint64_t counter_read(const struct futex_counter *counter)
{
    return atomic_load_explicit(&counter->value, memory_order_acquire);
}

static inline void counter_raise(struct futex_counter *counter, uint64_t value)
{
    atomic_store_explicit(&counter->core, sched_getcpu() + 1, memory_order_relaxed);
    atomic_exchange(&counter->value, value);
    if (atomic_load(&counter->asleep) & 1)
        counter_wake(counter);
}

// Raises a counter that more than one thread may raise.
static inline void counter_bump(struct futex_counter *counter)
{
    atomic_fetch_add(&counter->value, 1);
    if (atomic_load(&counter->asleep) & 1)
        counter_wake(counter);
}

// Waits until the value is at least `wanted`; false if the peer went away. While it polls it
// prefetches two lines at `needed_next`, if not null, so that the cache misses overlap.
bool counter_await(struct futex_counter *counter, uint64_t wanted, const struct wait_policy *wait,
                   const void *needed_next);

// Its two halves. Each returns whether the value has come; a sleep may also end early.
bool counter_poll(const struct futex_counter *counter, uint64_t wanted,
                  const struct wait_policy *wait, const void *needed_next);
bool counter_sleep(struct futex_counter *counter, uint64_t wanted, int64_t longest_ns);

// Whether polling pays in this process: CULVERT_SPIN, or else whether there are cores to spare.
bool spinning_pays(void);
