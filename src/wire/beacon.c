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
#define PEER_CHECK_NS (100 * NS_PER_MS)

bool spinning_pays(void)
{
    return setting_flag(SETTING_SPIN, usable_cores() >= CORES_FOR_SPINNING);
}

void beacon_wake(struct beacon *beacon)
{
    atomic_store(&beacon->asleep, 0);
    syscall(SYS_futex, &beacon->asleep, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

// Yields now and then, in case the thread it waits for needs this core.
static bool spin(const struct beacon *beacon, uint64_t wanted, int64_t limit_ns,
                 const void *needed_next)
{
    int64_t began = 0;
    int64_t yielded = 0;
    for (;;) {
        for (int i = 0; i < POLLS_PER_CLOCK_READ; i++) {
            if (needed_next)
                __builtin_prefetch(needed_next);
            if (beacon_read(beacon) >= wanted)
                return true;
            __builtin_ia32_pause();
        }
        int64_t now = clock_ns();
        if (!began)
            began = yielded = now;
        if (now - began >= limit_ns)
            return false;
        if (now - yielded >= YIELD_INTERVAL_NS) {
            sched_yield();
            yielded = now;
        }
    }
}

bool beacon_await(struct beacon *beacon, uint64_t wanted, const struct patience *patience,
                  const void *needed_next)
{
    if (beacon_read(beacon) >= wanted ||
        (patience->spin_ns && spin(beacon, wanted, patience->spin_ns, needed_next)))
        return true;
    const struct timespec interval = {.tv_nsec = PEER_CHECK_NS};
    for (;;) {
        atomic_store(&beacon->asleep, 1);
        if (atomic_load(&beacon->value) >= wanted)
            return true;
        syscall(SYS_futex, &beacon->asleep, FUTEX_WAIT, 1, patience->peer_gone ? &interval : NULL,
                NULL, 0);
        if (beacon_read(beacon) >= wanted)
            return true;
        if (patience->peer_gone && patience->peer_gone())
            return false;
    }
}
