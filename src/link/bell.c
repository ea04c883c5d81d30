#include "link/bell.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"

bool bell_open(struct bell *bell)
{
    bell->event = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return bell->event >= 0;
}

void bell_close(struct bell *bell)
{
    close(bell->event);
}

void bell_ring(struct bell *bell)
{
    bell->rung = true;
    if (atomic_exchange(&bell->sleeping, false))
        eventfd_write(bell->event, 1);
}

bool bell_answer(struct bell *bell)
{
    return bell->rung && atomic_exchange(&bell->rung, false);
}

bool bell_wait(struct bell *bell, struct pollfd *watched, size_t count, int64_t longest_ns)
{
    struct timespec longest = {0};
    if (longest_ns > 0) {
        bell->sleeping = true;
        if (!bell->rung)
            longest = (struct timespec){longest_ns / NS_PER_S, longest_ns % NS_PER_S};
    }
    watched[0] = (struct pollfd){.fd = bell->event, .events = POLLIN};
    int ready = ppoll(watched, count, &longest, NULL);
    bell->sleeping = false;
    eventfd_t rings;
    if (watched[0].revents)
        eventfd_read(bell->event, &rings);
    return ready >= 0;
}
