#include "net/link/wakeup.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"

bool wakeup_open(struct wakeup *wakeup)
{
    wakeup->event = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return wakeup->event >= 0;
}

void wakeup_close(struct wakeup *wakeup)
{
    close(wakeup->event);
}

void wakeup_signal(struct wakeup *wakeup)
{
    wakeup->rung = true;
    if (atomic_exchange(&wakeup->sleeping, false))
        eventfd_write(wakeup->event, 1);
}

bool wakeup_take(struct wakeup *wakeup)
{
    return wakeup->rung && atomic_exchange(&wakeup->rung, false);
}

bool wakeup_wait(struct wakeup *wakeup, struct pollfd *watched, size_t count, int64_t longest_ns)
{
    struct timespec longest = {0};
    if (longest_ns > 0) {
        wakeup->sleeping = true;
        if (!wakeup->rung)
            longest = (struct timespec){longest_ns / NS_PER_S, longest_ns % NS_PER_S};
    }
    watched[0] = (struct pollfd){.fd = wakeup->event, .events = POLLIN};
    int ready = ppoll(watched, count, &longest, NULL);
    wakeup->sleeping = false;
    eventfd_t rings;
    if (watched[0].revents)
        eventfd_read(wakeup->event, &rings);
    return ready >= 0;
}
