// A *claim* is for the room that a call needs beyond what the client already has. The call's thread
// waits while the suspension's thread gets it. There is one at a time, and it stands until the call
// has ended, so that no other client takes the room first.
#pragma once
#include "worker/backing/gpus.h"

enum claim_state {
    CLAIM_NONE,
    CLAIM_PENDING,
    CLAIM_MET,
    CLAIM_REFUSED,
};

struct claim {
    enum claim_state state;
    unsigned serial;
    CUdevice device;
    uint64_t bytes;
    bool beyond_free;
};

void claims_start(void);
struct claim claim_now(void);
void claim_settle(enum claim_state state);

// Whether there is a manager that swaps, and it has been heard from since `since` or lately.
bool manager_is_there(int64_t since);

// Waits until the manager has acted on all that is in the account. False if there is none.
bool ask_manager(void);
