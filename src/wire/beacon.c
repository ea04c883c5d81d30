#include "wire/beacon.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/cores.h"
#include "base/settings.h"
#include "base/thread.h"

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

void beacon_wake(struct beacon *beacon)
{
    atomic_fetch_add(&beacon->asleep, 1);
    syscall(SYS_futex, &beacon->asleep, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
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
        again ? (int64_t)smaller(larger(PENALTY_GROWTH * crowding.penalty, SHORTEST_PENALTY_NS),
                                 LONGEST_PENALTY_NS)
              : 0;
    crowding.until = now + crowding.penalty;
}

static bool poll_briefly(const struct beacon *beacon, uint64_t wanted, const void *needed_next)
{
    for (int i = 0; i < POLLS_PER_CLOCK_READ; i++) {
        if (needed_next) {
            __builtin_prefetch(needed_next);
            __builtin_prefetch((const char *)needed_next + CACHE_LINE);
        }
        if (beacon_read(beacon) >= wanted)
            return true;
        __builtin_ia32_pause();
    }
    return false;
}

static int raiser_core(const struct beacon *beacon)
{
    return atomic_load_explicit(&beacon->core, memory_order_relaxed) - 1;
}

// Two threads that poll for each other on one core take turns. It yields for that reason only,
// since on a busy core a yield gives a whole time slice away.
static void leave_raisers_core(const struct beacon *beacon, const struct patience *patience)
{
    int core = raiser_core(beacon);
    if (core == sched_getcpu() && !(patience->gives_way && thread_avoid_core(core)))
        sched_yield();
}

static bool may_poll_on(const struct beacon *beacon, const struct patience *patience, int64_t began,
                        int64_t now)
{
    if (now < crowding.until &&
        (now - began >= CROWDED_SPIN_NS || raiser_core(beacon) == sched_getcpu()))
        return false;
    return now - began < patience->spin_ns;
}

static bool spin(const struct beacon *beacon, uint64_t wanted, const struct patience *patience,
                 const void *needed_next)
{
    if (poll_briefly(beacon, wanted, needed_next))
        return true;
    const int64_t began = clock_ns();
    for (int64_t now = began; may_poll_on(beacon, patience, began, now);) {
        int64_t before = now;
        if (patience->called_away && patience->called_away())
            return false;
        leave_raisers_core(beacon, patience);
        bool arrived = poll_briefly(beacon, wanted, needed_next);
        now = clock_ns();
        if (now - before >= LOST_CORE_NS)
            note_lost_core(now);
        if (arrived)
            return true;
    }
    // In a virtual machine idle cores look busy, and the kernel wakes a thread beside its waker.
    // Where no core is idle that is the best place, since the waker yields it.
    if (patience->gives_way)
        thread_avoid_core(began < crowding.until ? NO_CORE : raiser_core(beacon));
    return false;
}

bool beacon_poll(const struct beacon *beacon, uint64_t wanted, const struct patience *patience,
                 const void *needed_next)
{
    return beacon_read(beacon) >= wanted ||
           (patience->spin_ns && spin(beacon, wanted, patience, needed_next));
}

bool beacon_sleep(struct beacon *beacon, uint64_t wanted, int64_t longest_ns)
{
    const struct timespec limit = {longest_ns / NS_PER_S, longest_ns % NS_PER_S};
    uint32_t asleep = atomic_fetch_or(&beacon->asleep, 1) | 1;
    if (atomic_load(&beacon->value) < wanted)
        syscall(SYS_futex, &beacon->asleep, FUTEX_WAIT, asleep, longest_ns == NEVER ? NULL : &limit,
                NULL, 0);
    return beacon_read(beacon) >= wanted;
}

bool beacon_await(struct beacon *beacon, uint64_t wanted, const struct patience *patience,
                  const void *needed_next)
{
    if (beacon_poll(beacon, wanted, patience, needed_next))
        return true;
    while (!beacon_sleep(beacon, wanted, patience->peer_gone ? PEER_CHECK_NS : NEVER))
        if (patience->peer_gone && patience->peer_gone())
            return false;
    return true;
}
