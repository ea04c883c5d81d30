#include "os/futex_fd.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "os/thread.h"

struct futex_watch {
    struct futex_counter armings;
    _Atomic uint64_t wanted;
    struct futex_counter *counter;
    const uint64_t *_Atomic seen; // null once it is stopped
    unsigned rest_us;
    struct futex_watch *next;
};

static struct futex_watch *watches;
static int descriptor = -1;
static pthread_mutex_t stopping = PTHREAD_MUTEX_INITIALIZER; // keeps a watch from being freed

static void discard(struct futex_watch *watch)
{
    munmap((void *)round_down((uintptr_t)watch->counter, PAGE_BYTES), PAGE_BYTES);
    free(watch);
}

static void *relay(void *argument)
{
    static const struct wait_policy sleeps = {0};
    struct futex_watch *watch = argument;
    thread_wake_promptly();
    for (uint64_t armed = 0; counter_await(&watch->armings, armed + 1, &sleeps, NULL);) {
        armed = counter_read(&watch->armings);
        if (!watch->seen)
            break;
        counter_await(watch->counter, watch->wanted, &sleeps, NULL);
        eventfd_write(descriptor, 1);
        if (watch->rest_us)
            usleep(watch->rest_us);
    }
    pthread_mutex_lock(&stopping);
    discard(watch);
    pthread_mutex_unlock(&stopping);
    return NULL;
}

struct futex_watch *futex_watch_start(struct futex_counter *counter, const uint64_t *seen,
                                      unsigned rest_us)
{
    if (descriptor < 0 && (descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return NULL;
    size_t offset = (uintptr_t)counter % PAGE_BYTES;
    struct futex_watch *watch = aligned_alloc(alignof(struct futex_watch), sizeof *watch);
    char *page =
        watch ? mremap((char *)counter - offset, 0, PAGE_BYTES, MREMAP_MAYMOVE) : MAP_FAILED;
    if (page == MAP_FAILED) {
        free(watch);
        return NULL;
    }
    *watch = (struct futex_watch){.counter = (void *)(page + offset), seen, rest_us, watches};
    if (thread_start("culvert-futex", relay, watch))
        return watches = watch;
    discard(watch);
    errno = EAGAIN;
    return NULL;
}

void futex_watch_stop(struct futex_watch *watch)
{
    struct futex_watch **link = &watches;
    while (*link != watch)
        link = &(*link)->next;
    *link = watch->next;
    pthread_mutex_lock(&stopping);
    watch->seen = NULL;
    counter_bump(&watch->armings);
    atomic_store(&watch->counter->value, UINT64_MAX); // whatever the peer left there
    counter_wake(watch->counter);
    pthread_mutex_unlock(&stopping);
}

void futex_fd_arm(void)
{
    for (struct futex_watch *at = watches; at; at = at->next)
        if (atomic_exchange(&at->wanted, *at->seen + 1) != *at->seen + 1)
            counter_bump(&at->armings);
}

int futex_fd(void)
{
    return descriptor;
}

void futex_fd_clear(void)
{
    eventfd_read(descriptor, &(eventfd_t){0});
}
