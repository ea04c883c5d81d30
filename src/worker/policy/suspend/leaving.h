// Takes the client's memory off the GPU, or its contexts too. For the suspension's thread.
#pragma once
#include "worker/policy/suspend/drain.h"

extern bool is_suspended;

// So many bytes from each GPU, by its ordinal.
enum blocker swap_out(const uint64_t *bytes, bool only_if_idle);

enum blocker suspend(bool only_if_idle, const char *driver_path);

// The same without a wait, for a client that is known to have no work.
enum blocker swap_out_everything(void);

// Tells the manager that NVML's figure for this worker changes between the two.
void ledger_note_moving(bool is_moving);
