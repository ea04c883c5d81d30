// The control protocol. A connection carries one inquiry, inside a hello for SERVICE_CONTROL. After
// the welcome the manager sends one answer, when it has one, and closes the connection.
#pragma once
#include <stdint.h>

#define INQUIRY_VERSION 1U

// These numbers are permanent.
enum verb {
    VERB_LIST = 1,
    VERB_ROOM = 2,
    VERB_KILL = 3,
    VERB_SUSPEND = 4,
    VERB_RESUME = 5,
    VERB_HOLD = 6 // suspend until VERB_RESUME
};

enum inquiry_flags {
    // Set by a server with --upstream: the asker is one of its tenants, and has only that one's
    // part.
    INQUIRY_OWN_PARTY = 1
};

struct inquiry {
    uint32_t version; // keeps its place in every version
    uint32_t verb;
    uint32_t flags;
    uint32_t client; // the ID that the verb acts on
};
