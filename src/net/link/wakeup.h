// Lets any thread wake one that waits in poll(). Ringing costs a system call only for a sleeper.
#pragma once
#include <poll.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A zeroed wakeup can be rung before it is opened. The ringer sets `rung` and then reads
// `sleeping`, the waiter does the reverse, so one of them always sees the other.
struct wakeup {
    int event;
    atomic_bool rung;
    atomic_bool sleeping;
};

bool wakeup_open(struct wakeup *wakeup);
void wakeup_close(struct wakeup *wakeup);
void wakeup_signal(struct wakeup *wakeup);

// Whether it was rung since the last call. Call it before looking at what ringers change.
bool wakeup_take(struct wakeup *wakeup);

// Like poll(), but an unanswered ring ends the wait too. It fills in watched[0] itself. False if a
// signal came.
bool wakeup_wait(struct wakeup *wakeup, struct pollfd *watched, size_t count, int64_t longest_ns);
