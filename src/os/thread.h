#pragma once
#include <stdbool.h>

// Starts a detached thread that takes none of the program's signals. `name` has up to 15 bytes.
bool thread_start(const char *name, void *(*run)(void *argument), void *argument);

#define NO_CORE (-1)

// Lets the calling thread use every core of the main thread but this one. False if none is left.
bool thread_avoid_core(int core);

// Asks for a short time slice, so that on a busy machine this thread runs as soon as it is woken.
// Linux honours it from 6.12 on.
void thread_wake_promptly(void);

// How many cores this process can keep busy, by its affinity and its cgroup's quota. At least 1.
unsigned usable_cores(void);
