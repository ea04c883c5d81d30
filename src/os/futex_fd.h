// Lets a loop that polls descriptors wake for futex counters in shared memory too. A futex cannot
// be polled, so a thread waits for each counter, and signals one descriptor that they all share.
#pragma once
#include "os/futex_counter.h"

// Has its own mapping of the counter. It rests after each signal, for a peer that could otherwise
// keep the loop spinning. Null on failure, with errno set.
struct futex_watch *futex_watch_start(struct futex_counter *counter, const uint64_t *seen,
                                      unsigned rest_us);

// For when the peer has ended, since it overwrites the counter.
void futex_watch_stop(struct futex_watch *watch);

// Call it before each sleep. The descriptor turns readable once any counter is past its `seen`.
void futex_fd_arm(void);

int futex_fd(void); // -1 before the first watch
void futex_fd_clear(void);
