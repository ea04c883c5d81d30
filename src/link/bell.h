// Lets any thread wake one that waits in poll(). Ringing costs a system call only for a sleeper.
#pragma once
#include <poll.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A zeroed bell can be rung before it is opened. The ringer sets `rung` and then reads `sleeping`,
// the waiter does the reverse, so one of them always sees the other.
struct bell {
    int event;
    atomic_bool rung;
    atomic_bool sleeping;
};

bool bell_open(struct bell *bell);
void bell_close(struct bell *bell);
void bell_ring(struct bell *bell);

// Whether it was rung since the last call. Call it before looking at what ringers change.
bool bell_answer(struct bell *bell);

// Like poll(), but an unanswered ring ends the wait too. It fills in watched[0] itself. False if a
// signal came.
bool bell_wait(struct bell *bell, struct pollfd *watched, size_t count, int64_t longest_ns);
