#include "bridge/sentries.h"

#include <stdlib.h>
#include <sys/eventfd.h>

#include "base/thread.h"

struct sentry {
    struct beacon orders; // the value to wait for
    struct beacon *beacon;
    const uint64_t *seen;
    struct sentry *next;
};

static struct sentry *sentries;
static int alarm_file = -1;

static void *stand_guard(void *argument)
{
    static const struct patience sleeps = {0};
    struct sentry *sentry = argument;
    thread_wake_promptly();
    for (uint64_t wanted = 0; beacon_await(&sentry->orders, wanted + 1, &sleeps, NULL);) {
        wanted = beacon_read(&sentry->orders);
        beacon_await(sentry->beacon, wanted, &sleeps, NULL);
        eventfd_write(alarm_file, 1);
    }
    return NULL;
}

bool sentry_add(struct beacon *beacon, const uint64_t *seen)
{
    if (alarm_file < 0)
        alarm_file = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    struct sentry *sentry = aligned_alloc(alignof(struct sentry), sizeof *sentry);
    if (!sentry)
        return false;
    *sentry = (struct sentry){.beacon = beacon, .seen = seen, .next = sentries};
    sentries = sentry;
    return alarm_file >= 0 && thread_start("culvert-sentry", stand_guard, sentry);
}

void sentries_post(void)
{
    for (struct sentry *at = sentries; at; at = at->next)
        if (beacon_read(&at->orders) <= *at->seen)
            beacon_raise(&at->orders, *at->seen + 1);
}

int sentries_alarm(void)
{
    return alarm_file;
}

void sentries_silence(void)
{
    eventfd_t count;
    eventfd_read(alarm_file, &count);
}
