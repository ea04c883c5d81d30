// What api/ says about each call that crosses.
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "call_numbers.h"

enum effect {
    EFFECT_WORK,  // may start work on the GPU, or wait for it
    EFFECT_SYNC,  // starts none, but may report some as finished
    EFFECT_QUERY, // does neither
};

enum order {
    ORDER_ALL,    // follows every deferred call that has returned
    ORDER_STREAM, // follows those on its stream and its event
    ORDER_NONE,
};

// What a remembered reply depends on. The end of a context changes every scope but the first two.
enum scope {
    SCOPE_NONE,
    SCOPE_DEVICE,   // never changes
    SCOPE_CONTEXT,  // a context's flags and settings
    SCOPE_LIMITS,   // a context's limits, which a kernel's first launch can raise; and the next
    SCOPE_FUNCTION, // loaded code, and the attributes of the function in question
    SCOPE_STREAM,   // changes when a stream is destroyed
    SCOPE_MEMORY,   // changes when device memory is released
    SCOPE_POOLS,    // changes when a pool is destroyed, or another becomes the current one
    SCOPE_GRAPH,    // changes when an executable graph is destroyed
    SCOPE_NODES,    // changes when any graph is edited or destroyed
    SCOPE_COUNT
};

// What a call needs of memory that may be swapped out.
enum residency {
    RESIDENCY_NEEDED,
    RESIDENCY_NONE,
    RESIDENCY_POLL, // none, and a client that makes only such calls counts as idle
};

struct call_traits {
    const char *name; // null for a number that no call has
    uint8_t effect;
    uint8_t order;
    uint8_t remember;
    uint8_t forget;
    uint8_t residency;
    bool any_stream;    // its work may go to streams that it does not name
    bool is_capturable; // it may be deferred into a capture too
};

extern const struct call_traits call_traits[CALL_LIMIT];
