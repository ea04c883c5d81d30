#include "os/copy_pool.h"

#include <emmintrin.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "os/futex_counter.h"
#include "os/shared_file.h"
#include "os/thread.h"

#define HELPER_LIMIT 7
#define SHARE_BYTES (128 * KIB)
#define PREFETCH_BYTES (2 * KIB)
#define STREAMED_BYTES (512 * KIB)
#define FEWEST_SHARES 4
#define HELPER_SPIN_NS (300 * NS_PER_US) // enough to bridge two pieces of one transfer

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 // since Linux 6.1
#endif

struct task {
    void (*work)(char *to, const char *from, size_t size);
    char *to;
    const char *from;
    size_t size;
    size_t share;
};

// One job at a time. Its fields are read only after a share is claimed, and do not change until
// every share is finished.
static struct {
    struct task task;
    alignas(CACHE_LINE) _Atomic size_t unclaimed;
    alignas(CACHE_LINE) _Atomic size_t unfinished;
} job;

static pthread_mutex_t in_use = PTHREAD_MUTEX_INITIALIZER;
static struct futex_counter jobs_posted;
static atomic_bool resting;

static bool is_resting(void)
{
    return atomic_load_explicit(&resting, memory_order_relaxed);
}

static struct wait_policy helper_wait = {.gives_way = true, .called_away = is_resting};

static void copy(char *to, const char *from, size_t size)
{
    memcpy(to, from, size);
}

static void copy_unchecked(char *to, const char *from, size_t size)
{
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(size) : : "memory");
}

static void stream(char *to, const char *from, size_t size)
{
    size_t at = min_u64(size, -(uintptr_t)to % CACHE_LINE);
    memcpy(to, from, at);
    for (; size - at >= CACHE_LINE; at += CACHE_LINE) {
        __builtin_prefetch(from + at + PREFETCH_BYTES, 0, 1);
        for (size_t i = at; i < at + CACHE_LINE; i += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
    }
    memcpy(to + at, from + at, size - at);
    _mm_sfence();
}

// Collapsing works even where shared memory gets no huge pages by default, once one page is there.
static void populate(char *pages, const char *unused, size_t size)
{
    (void)unused;
    *(volatile char *)pages = 0;
    if (size == HUGE_PAGE_BYTES && madvise(pages, size, MADV_COLLAPSE) == 0)
        return;
    for (size_t at = 0; at < size; at += PAGE_BYTES)
        ((volatile char *)pages)[at] = 0;
}

static size_t share_count(const struct task *task)
{
    return (task->size + task->share - 1) / task->share;
}

static void do_share(const struct task *task, size_t number)
{
    size_t at = number * task->share;
    task->work(task->to + at, task->from + at, min_u64(task->share, task->size - at));
}

static void take_shares(void)
{
    for (size_t left = job.unclaimed; left;) {
        if (!atomic_compare_exchange_weak(&job.unclaimed, &left, left - 1))
            continue;
        do_share(&job.task, share_count(&job.task) - left);
        job.unfinished--;
        left = job.unclaimed;
    }
}

static void *help(void *unused)
{
    (void)unused;
    for (uint64_t seen = 0; counter_await(&jobs_posted, seen + 1, &helper_wait, NULL);) {
        seen = counter_read(&jobs_posted);
        take_shares();
    }
    return NULL;
}

// Half the cores at most, the caller's included: the worker needs some too.
static void start_helpers(void)
{
    helper_wait.spin_ns = spinning_pays() ? HELPER_SPIN_NS : 0;
    for (size_t i = 1; i < min_u64(usable_cores() / 2, HELPER_LIMIT + 1); i++)
        thread_start("culvert-copy", help, NULL);
}

static void share_out(struct task task)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    size_t count = share_count(&task);
    if (count < FEWEST_SHARES || pthread_mutex_trylock(&in_use) != 0) {
        for (size_t number = 0; number < count; number++)
            do_share(&task, number);
        return;
    }
    pthread_once(&once, start_helpers);
    resting = false;
    job.task = task;
    job.unclaimed = job.unfinished = count;
    counter_raise(&jobs_posted, counter_read(&jobs_posted) + 1);
    take_shares();
    while (job.unfinished)
        sched_yield();
    pthread_mutex_unlock(&in_use);
}

void pool_copy(void *to, const void *from, size_t size)
{
    share_out((struct task){copy, to, from, size, SHARE_BYTES});
}

void pool_copy_uncached(void *to, const void *from, size_t size)
{
    share_out((struct task){size < STREAMED_BYTES ? copy : stream, to, from, size, SHARE_BYTES});
}

void pool_copy_pages(void *to, const void *from, size_t size)
{
    share_out((struct task){copy_unchecked, to, from, size, SHARE_BYTES});
}

void pool_populate(void *pages, size_t size)
{
    share_out((struct task){populate, pages, pages, size, HUGE_PAGE_BYTES});
}

void pool_read(void (*read)(char *unused, const char *bytes, size_t size), const void *bytes,
               size_t size)
{
    share_out((struct task){read, (char *)bytes, bytes, size, SHARE_BYTES});
}

void pool_rest(void)
{
    resting = true;
}
