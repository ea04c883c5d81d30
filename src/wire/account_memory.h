// Memory quotas, as a manager and its workers share them.
#pragma once
#include <stdalign.h>
#include <stdatomic.h>

#include "base/numbers.h"

// What one worker holds, in bytes.
struct ledger_slot {
    _Atomic uint64_t gpu;
    _Atomic uint64_t pinned;
    _Atomic uint64_t first_export; // the number of its first IPC handle; see account_exports.h
};

struct account_memory {
    _Atomic uint64_t gpu_limit; // this client's own, set before its hello; zero is none
};
