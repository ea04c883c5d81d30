#include "wire/beacon.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/cores.h"
#include "base/settings.h"

#define CORES_FOR_SPINNING 3
#define POLLS_PER_CLOCK_READ 128
#define YIELD_INTERVAL_NS (50 * NS_PER_US)
#define LOST_CORE_NS (700 * NS_PER_US) // about the shortest time slice
#define CROWDING_MEMORY_NS (30 * NS_PER_MS)
#define SHORTEST_PENALTY_NS (10 * NS_PER_MS)
#define LONGEST_PENALTY_NS (320 * NS_PER_MS)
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
// once. So after losing the core twice in a row, a thread keeps from polling for a while.
struct crowding {
    int64_t last_loss;
    int64_t penalty;
    int64_t until;
};

static _Thread_local struct crowding crowding;

static void note_lost_core(int64_t now)
{
    bool again = now - larger(crowding.last_loss, crowding.until) < CROWDING_MEMORY_NS;
    crowding.penalty = again ? (int64_t)smaller(larger(2 * crowding.penalty, SHORTEST_PENALTY_NS),
                                                LONGEST_PENALTY_NS)
                             : 0;
    crowding.last_loss = now;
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

// Yields now and then, in case the thread it waits for needs this core.
static bool spin(const struct beacon *beacon, uint64_t wanted, int64_t limit_ns,
                 const void *needed_next)
{
    if (poll_briefly(beacon, wanted, needed_next))
        return true;
    const int64_t began = clock_ns();
    for (int64_t now = began, yielded = began; now - began < limit_ns && now >= crowding.until;) {
        int64_t before = now;
        if (now - yielded >= YIELD_INTERVAL_NS) {
            sched_yield();
            yielded = now;
        }
        bool arrived = poll_briefly(beacon, wanted, needed_next);
        now = clock_ns();
        if (now - before >= LOST_CORE_NS)
            note_lost_core(now);
        if (arrived)
            return true;
    }
    return false;
}

bool beacon_await(struct beacon *beacon, uint64_t wanted, const struct patience *patience,
                  const void *needed_next)
{
    if (beacon_read(beacon) >= wanted ||
        (patience->spin_ns && spin(beacon, wanted, patience->spin_ns, needed_next)))
        return true;
    const struct timespec interval = {.tv_nsec = PEER_CHECK_NS};
    for (;;) {
        uint32_t asleep = atomic_fetch_or(&beacon->asleep, 1) | 1;
        if (atomic_load(&beacon->value) >= wanted)
            return true;
        syscall(SYS_futex, &beacon->asleep, FUTEX_WAIT, asleep,
                patience->peer_gone ? &interval : NULL, NULL, 0);
        if (beacon_read(beacon) >= wanted)
            return true;
        if (patience->peer_gone && patience->peer_gone())
            return false;
    }
}
