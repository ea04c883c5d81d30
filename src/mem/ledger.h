// The driver's memory as far as it is known here, kept current by the hooks. It sends the events,
// and remembers the driver's answers for as long as they are sure to hold.
#pragma once
#include <stdalign.h>
#include <stdatomic.h>

#include "mem/driver.h"

// Grows whenever an answer may have changed. It starts at 1, and has a cache line to itself.
extern struct ledger_generation {
    alignas(CACHE_LINE) _Atomic uint64_t value;
} ledger_generation;

struct answer {
    struct culvert_mem_info info;
    // The addresses that have this answer while the generation stays. If the type is not host, an
    // event will tell of their release. Empty if nothing can be promised.
    struct span valid;
    uint64_t generation;
};

CUresult ledger_lookup(uint64_t address, struct answer *answer);

// Declares that the driver had no memory yet when the hooks came.
void ledger_set_complete(void);

// After an allocation. `context` is the one that takes the memory with it, if any.
void ledger_allocated(struct span span, CUcontext context);

// The same for memory whose size only the driver knows, and which may be open already.
void ledger_imported(uint64_t address, CUcontext context);

// After a call that gave the address of memory which something else owns, such as a module.
void ledger_revealed(uint64_t address);

// Counts a close of imported memory. False if it may be the last.
bool ledger_stays_open(uint64_t address);

// A driver call that may release memory. While it runs, no answer about its span is remembered.
struct release {
    struct span span;
    struct record *taken;
    struct release *next;
};

enum release_outcome {
    RELEASED,
    RELEASED_IN_STREAM, // at some later moment
    NOT_RELEASED
};

// The allocation that holds the address. Empty if there is none.
struct span ledger_extent(uint64_t address);

void ledger_begin_release(struct release *release, struct span span);

// For a call that ends a context, or with NULL, one whose releases are not known in advance.
void ledger_begin_context_release(struct release *release, CUcontext context);

// Finds memory that went unannounced. Unless `thorough`, it trusts what contexts own.
void ledger_recheck(bool thorough);

void ledger_end_release(struct release *release, enum release_outcome outcome);
