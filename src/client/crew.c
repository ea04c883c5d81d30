#include "client/crew.h"

#include <pthread.h>
#include <sched.h>

#include "base/clock.h"
#include "base/cores.h"
#include "base/thread.h"
#include "wire/beacon.h"

#define HELPER_LIMIT 7
#define SHARE_BYTES (128 * KIB)
#define SMALLEST_SHARED_JOB (4 * SHARE_BYTES)
#define HELPER_SPIN_NS (300 * NS_PER_US) // enough to bridge two pieces of one transfer

// One job at a time. Its fields are read only after a share is claimed, and do not change until
// every share is finished.
static struct {
    char *to;
    const char *from; // null to touch
    size_t size;
    alignas(CACHE_LINE) _Atomic size_t unclaimed;
    alignas(CACHE_LINE) _Atomic size_t unfinished;
} job;

static pthread_mutex_t in_use = PTHREAD_MUTEX_INITIALIZER;
static struct beacon jobs_posted;
static struct patience helper_patience;

static void work_on(char *to, const char *from, size_t size)
{
    if (from)
        memcpy(to, from, size);
    for (size_t at = 0; !from && at < size; at += PAGE_BYTES)
        ((volatile char *)to)[at] = 0;
}

static void take_shares(void)
{
    for (size_t left = job.unclaimed; left;) {
        if (!atomic_compare_exchange_weak(&job.unclaimed, &left, left - 1))
            continue;
        size_t at = (job.size - 1) / SHARE_BYTES * SHARE_BYTES - (left - 1) * SHARE_BYTES;
        work_on(job.to + at, job.from ? job.from + at : NULL, smaller(SHARE_BYTES, job.size - at));
        job.unfinished--;
        left = job.unclaimed;
    }
}

static void *help(void *unused)
{
    (void)unused;
    for (uint64_t seen = 0; beacon_await(&jobs_posted, seen + 1, &helper_patience, NULL);) {
        seen = beacon_read(&jobs_posted);
        take_shares();
    }
    return NULL;
}

// Half the cores at most, the caller's included: the worker needs some too.
static void hire(void)
{
    helper_patience.spin_ns = spinning_pays() ? HELPER_SPIN_NS : 0;
    for (size_t i = 1; i < smaller(usable_cores() / 2, HELPER_LIMIT + 1); i++)
        thread_start("culvert-copy", help, NULL);
}

static void share_out(char *to, const char *from, size_t size)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (size < SMALLEST_SHARED_JOB || pthread_mutex_trylock(&in_use) != 0) {
        work_on(to, from, size);
        return;
    }
    pthread_once(&once, hire);
    job.to = to;
    job.from = from;
    job.size = size;
    job.unclaimed = job.unfinished = (size + SHARE_BYTES - 1) / SHARE_BYTES;
    beacon_raise(&jobs_posted, beacon_read(&jobs_posted) + 1);
    take_shares();
    while (job.unfinished)
        sched_yield();
    pthread_mutex_unlock(&in_use);
}

void crew_copy(void *to, const void *from, size_t size)
{
    share_out(to, from, size);
}

void crew_touch(void *pages, size_t size)
{
    share_out(pages, NULL, size);
}
