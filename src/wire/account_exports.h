// The IPC handles that a tenant's workers have exported, as keyed digests. Only workers use it.
#pragma once
#include <stdatomic.h>
#include <stdint.h>

// A digest has one set, where it replaces an ended worker's entry or else the oldest. The chance
// that any of the latest 150,000 has been replaced is below one in a thousand.
#define EXPORT_SETS 16384
#define EXPORT_WAYS 32

struct export_entry {
    _Atomic uint64_t stamp; // its number times LEDGER_SLOTS, plus its worker's slot; zero if empty
    _Atomic uint64_t digest;
};

struct ledger_exports {
    _Atomic uint64_t key;
    _Atomic uint64_t count;
    struct export_entry sets[EXPORT_SETS][EXPORT_WAYS];
};
