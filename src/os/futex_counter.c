#include "os/futex_counter.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/settings.h"
#include "os/thread.h"

#define CORES_FOR_SPINNING 3
#define POLLS_PER_CLOCK_READ 128
#define LOST_CORE_NS (700 * NS_PER_US) // about the shortest time slice
#define CROWDING_MEMORY_NS (100 * NS_PER_MS)
#define SHORTEST_PENALTY_NS (20 * NS_PER_MS)
#define PENALTY_GROWTH 4
#define LONGEST_PENALTY_NS (320 * NS_PER_MS)
#define CROWDED_SPIN_NS (20 * NS_PER_US) // about what a sleep and a wake-up cost
#define PEER_CHECK_NS (100 * NS_PER_MS)

bool spinning_pays(void)
{
    return setting_flag(SETTING_SPIN, usable_cores() >= CORES_FOR_SPINNING);
}

void counter_wake(struct futex_counter *counter)
{
    atomic_fetch_add(&counter->asleep, 1);
    syscall(SYS_futex, &counter->asleep, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

// A thread that polls on a busy core loses whole time slices, while one that sleeps is woken at
// once. So after losing the core twice in a row, a thread hardly polls for a while.
struct crowding {
    int64_t penalty;
    int64_t until;
};

static _Thread_local struct crowding crowding;

static void note_lost_core(int64_t now)
{
    if (now < crowding.until)
        return;
    bool again = now - crowding.until < CROWDING_MEMORY_NS;
    crowding.penalty =
        again ? (int64_t)min_u64(max_u64(PENALTY_GROWTH * crowding.penalty, SHORTEST_PENALTY_NS),
                                 LONGEST_PENALTY_NS)
              : 0;
    crowding.until = now + crowding.penalty;
}

static bool poll_briefly(const struct futex_counter *counter, uint64_t wanted,
                         const void *needed_next)
{
    for (int i = 0; i < POLLS_PER_CLOCK_READ; i++) {
        if (needed_next) {
            __builtin_prefetch(needed_next);
            __builtin_prefetch((const char *)needed_next + CACHE_LINE);
        }
        if (counter_read(counter) >= wanted)
            return true;
        __builtin_ia32_pause();
    }
    return false;
}

static int raiser_core(const struct futex_counter *counter)
{
    return atomic_load_explicit(&counter->core, memory_order_relaxed) - 1;
}

// Two threads that poll for each other on one core take turns. It yields for that reason only,
// since on a busy core a yield gives a whole time slice away.
static void leave_raisers_core(const struct futex_counter *counter, const struct wait_policy *wait)
{
    int core = raiser_core(counter);
    if (core == sched_getcpu() && !(wait->gives_way && thread_avoid_core(core)))
        sched_yield();
}

static bool may_poll_on(const struct futex_counter *counter, const struct wait_policy *wait,
                        int64_t began, int64_t now)
{
    if (now < crowding.until &&
        (now - began >= CROWDED_SPIN_NS || raiser_core(counter) == sched_getcpu()))
        return false;
    return now - began < wait->spin_ns;
}

static bool spin(const struct futex_counter *counter, uint64_t wanted,
                 const struct wait_policy *wait, const void *needed_next)
{
    if (poll_briefly(counter, wanted, needed_next))
        return true;
    const int64_t began = clock_ns();
    for (int64_t now = began; may_poll_on(counter, wait, began, now);) {
        int64_t before = now;
        if (wait->called_away && wait->called_away())
            return false;
        leave_raisers_core(counter, wait);
        bool arrived = poll_briefly(counter, wanted, needed_next);
        now = clock_ns();
        if (now - before >= LOST_CORE_NS)
            note_lost_core(now);
        if (arrived)
            return true;
    }
    // In a virtual machine idle cores look busy, and the kernel wakes a thread beside its waker.
    // Where no core is idle that is the best place, since the waker yields it.
    if (wait->gives_way)
        thread_avoid_core(began < crowding.until ? NO_CORE : raiser_core(counter));
    return false;
}

bool counter_poll(const struct futex_counter *counter, uint64_t wanted,
                  const struct wait_policy *wait, const void *needed_next)
{
    return counter_read(counter) >= wanted ||
           (wait->spin_ns && spin(counter, wanted, wait, needed_next));
}

bool counter_sleep(struct futex_counter *counter, uint64_t wanted, int64_t longest_ns)
{
    const struct timespec limit = {longest_ns / NS_PER_S, longest_ns % NS_PER_S};
    uint32_t asleep = atomic_fetch_or(&counter->asleep, 1) | 1;
    if (atomic_load(&counter->value) < wanted)
        syscall(SYS_futex, &counter->asleep, FUTEX_WAIT, asleep,
                longest_ns == NEVER ? NULL : &limit, NULL, 0);
    return counter_read(counter) >= wanted;
}

bool counter_await(struct futex_counter *counter, uint64_t wanted, const struct wait_policy *wait,
                   const void *needed_next)
{
    if (counter_poll(counter, wanted, wait, needed_next))
        return true;
    while (!counter_sleep(counter, wanted, wait->peer_gone ? PEER_CHECK_NS : NEVER))
        if (wait->peer_gone && wait->peer_gone())
            return false;
    return true;
}
