// What the manager waits for in one turn of its loop. Each part adds its descriptors and its next
// deadline, and looks at the outcome afterwards.
#pragma once
#include <assert.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/clock.h"

#define WATCH_LIMIT 1024

struct watch {
    struct pollfd entries[WATCH_LIMIT];
    unsigned count;
    int64_t deadline; // by clock_ns
};

static inline void watch_descriptor(struct watch *watch, int descriptor)
{
    assert(watch->count < WATCH_LIMIT);
    if (descriptor >= 0)
        watch->entries[watch->count++] = (struct pollfd){.fd = descriptor, .events = POLLIN};
}

static inline void watch_until(struct watch *watch, int64_t deadline)
{
    if (deadline < watch->deadline)
        watch->deadline = deadline;
}

// A number may have been closed and reused since the wait, so read without blocking.
static inline bool watch_fired(const struct watch *watch, int descriptor)
{
    for (unsigned i = 0; i < watch->count; i++)
        if (watch->entries[i].fd == descriptor)
            return watch->entries[i].revents != 0;
    return false;
}
