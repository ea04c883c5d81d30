// Waits until the client has no call under way and no work on the GPU.
#pragma once
#include "worker/policy/suspend/blockers.h"
#include "worker/policy/suspend/gate.h"

struct attempt {
    int64_t deadline;
    bool gives_way;   // to any call
    uint32_t devices; // a bit for each on which a context was found
};

struct attempt attempt_begin(bool gives_way);

// Sets the gate, and leaves it so whatever the outcome.
enum blocker drain(struct attempt *attempt, enum admission admission);

// Admits all that the memory on the GPU allows.
void gate_reopen(void);
