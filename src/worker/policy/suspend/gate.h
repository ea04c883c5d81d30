// Keeps the channels' calls out of the driver while memory or contexts are off the GPU.
#pragma once
#include <stdbool.h>

enum admission {
    ADMITS_ALL,
    ADMITS_PASSIVE, // only calls that need no device memory
    ADMITS_NONE,
};

// Only the suspension's thread calls these.

void gate_set(enum admission admission);
enum admission gate_admission(void);

// Whether no call is being served that would not be admitted now. Once true, it stays so.
bool gate_is_clear(void);

bool gate_has_waiters(void);

// Whether calls that only release things are put off rather than held.
void gate_postpone(bool postpones);

// For a channel's thread that waits in the middle of a call, so that its client can be swapped out
// meanwhile. False on any other thread.
bool gate_step_out(void);
void gate_step_in(void);

// Called as each call ends in which a thread has stepped out.
extern void (*gate_after_stepping_out)(void);
