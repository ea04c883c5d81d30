// Estimates a context's load from when it has work. Beside others, even the shortest work first
// waits for their time slices, so the start of each burst does not count. Nor does time at a closed
// gate, either way. It reads no clock.
#pragma once
#include "protocol/account_timeslice.h"

enum load_state {
    LOAD_IDLE,
    LOAD_WORKING,
    LOAD_HELD
};

// All zeros is a context that has always been idle.
struct load {
    double level; // from 0 to FULL_LOAD
    enum load_state state;
    int64_t since;
    int64_t burst_began;
    int64_t burst_paused;
};

// Says what the context does from now on.
void load_note(struct load *load, enum load_state state, unsigned rivals, int64_t now);
