// This process's address space, as /proc/self/maps describes it.
#pragma once
#include <stdbool.h>
#include <sys/types.h>

#include "base/numbers.h"

struct mapping {
    uint64_t start;
    uint64_t end;
    uint64_t offset;
    ino_t inode;
    bool readable;
    bool writable;
    bool executable;
    bool shared;
    const char *path; // empty if anonymous; valid during the visit only
};

typedef bool maps_visitor(const struct mapping *mapping, void *argument);

// Visits the mappings that end above `from`, in address order, until `visit` returns false. False
// if /proc is missing.
bool maps_walk_from(uint64_t from, maps_visitor *visit, void *argument);

static inline bool maps_walk(maps_visitor *visit, void *argument)
{
    return maps_walk_from(0, visit, argument);
}

// Opens the file behind a mapping, or returns -1 if it cannot be reached or was replaced.
int mapping_open(const struct mapping *mapping, int flags);

// Takes exactly these free addresses, with no access and no memory behind them.
bool hold_addresses(struct span span);

// Turns pages that the caller owns back into held addresses.
void return_to_hold(struct span span);
