#include "manager/turns_bell.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/thread.h"

#define REST_US 200 // so that no worker can keep the manager spinning

struct turns_bell {
    struct account *account; // a mapping of its own
    bool closed;
};

static int rung = -1;
static pthread_mutex_t closing = PTHREAD_MUTEX_INITIALIZER; // guards `closed`

static bool is_closed(const struct turns_bell *bell)
{
    pthread_mutex_lock(&closing);
    bool closed = bell->closed;
    pthread_mutex_unlock(&closing);
    return closed;
}

static void discard(struct turns_bell *bell)
{
    munmap(bell->account, sizeof *bell->account);
    free(bell);
}

static void *relay(void *argument)
{
    struct turns_bell *bell = argument;
    struct beacon *reports = &bell->account->turns.reports;
    thread_wake_promptly();
    for (uint64_t seen = beacon_read(reports); !is_closed(bell);) {
        eventfd_write(rung, 1);
        usleep(REST_US);
        beacon_sleep(reports, seen + 1, NEVER);
        seen = beacon_read(reports);
    }
    discard(bell);
    return NULL;
}

struct turns_bell *turns_bell_open(struct account *account)
{
    if (rung < 0)
        rung = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    struct turns_bell *bell = rung < 0 ? NULL : calloc(1, sizeof *bell);
    if (!bell)
        return NULL;
    bell->account = mremap(account, 0, sizeof *account, MREMAP_MAYMOVE); // the same pages again
    if (bell->account == MAP_FAILED) {
        free(bell);
        return NULL;
    }
    if (thread_start("culvert-turns", relay, bell))
        return bell;
    discard(bell);
    errno = EAGAIN;
    return NULL;
}

void turns_bell_close(struct turns_bell *bell)
{
    struct beacon *reports = &bell->account->turns.reports;
    pthread_mutex_lock(&closing);
    bell->closed = true;
    // Whatever the worker left in the beacon, this ends a sleep and prevents the next.
    atomic_store(&reports->value, UINT64_MAX);
    beacon_wake(reports);
    pthread_mutex_unlock(&closing);
}

int turns_bells_descriptor(void)
{
    return rung;
}

void turns_bells_hush(void)
{
    eventfd_t count;
    eventfd_read(rung, &count);
}
