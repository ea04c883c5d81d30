// Lets one thread sleep on many beacons and on sockets at once. Each beacon has a thread that waits
// for it while the loop sleeps, and then raises an alarm on a descriptor.
#pragma once
#include "wire/beacon.h"

// `seen` is the loop's own variable for the last value that it has dealt with. False if no thread
// can be started.
bool sentry_add(struct beacon *beacon, const uint64_t *seen);

// Call it before each sleep.
void sentries_post(void);

int sentries_alarm(void); // -1 while there are none
void sentries_silence(void);
