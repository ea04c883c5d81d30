// Memory quotas, as a manager and its workers share them.
#pragma once
#include <stdalign.h>
#include <stdatomic.h>

#include "base/numbers.h"

// What one worker holds, in bytes.
struct ledger_slot {
    _Atomic uint64_t gpu; // the manager corrects it by a sample that was begun after `changed`
    _Atomic uint64_t pinned;
    _Atomic uint64_t first_export; // the number of its first IPC handle; see account_exports.h
    _Atomic uint64_t promised;     // GPU memory that the driver is about to take
    _Atomic int64_t changed;       // by clock_ns; NEVER during a call that may change `gpu`
};

struct account_memory {
    _Atomic uint64_t gpu_limit;     // this client's own, set before its hello; zero is none
    _Atomic uint64_t program_holds; // for an NVML worker with a limit: its program's GPU memory
    _Atomic uint64_t token_limit;   // for all the clients of its token together; zero is none
};
