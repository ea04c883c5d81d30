// The calls that are hooked, and their sites: the addresses at which programs can enter them. Each
// way of hooking sends a site's callers to its thunk, and provides its `original`.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "mem/site_limits.h"

struct call {
    const char *name; // with no version or _ptsz; NULL ends a list
    void *handler;    // takes the call's arguments, padded to five registers, and then the site
    enum {
        OWNED_BY_CONTEXT = 1, // what it allocates ends with the current context
        IN_STREAM = 2,        // what it frees stays until the stream gets there
        FROM_V2 = 4,          // the bare name is an older call, with 32-bit pointers
        FINDS_FUNCTIONS = 8   // it matters only when the functions themselves are not patched
    } traits;
};

extern const struct call driver_calls[];
extern const struct call runtime_calls[];

struct site {
    void *handler;  // first, for thunks.S
    void *original; // runs the call without the hook
    void *address;
    uint8_t traits;
    char symbol[SITE_BYTES - 3 * sizeof(void *) - sizeof(uint8_t)];
};

// Filled during set-up, before any thunk is reachable.
extern struct site sites[SITE_LIMIT];
extern unsigned site_count;

bool sites_add_exported(void *library, const struct call *calls);

// Adds the other addresses that cuGetProcAddress gives for the driver's calls.
bool sites_add_unexported(const struct call *calls);

// NULL if no site has this address.
struct site *site_at(const void *address);

void *site_thunk(const struct site *site);
