// The control protocol. A connection carries one inquiry, inside a hello for SERVICE_CONTROL. After
// the welcome the manager sends one answer, when it has one, and closes the connection.
#pragma once
#include <stdbool.h>
#include <stdint.h>

#define INQUIRY_VERSION 2U // raise it with any change to an answer's layout

// These numbers are permanent.
enum verb {
    VERB_LIST = 1,
    VERB_ROOM = 2,
    VERB_KILL = 3,
    VERB_SUSPEND = 4,
    VERB_RESUME = 5,
    VERB_HOLD = 6, // suspend until VERB_RESUME
    // These three get a `struct offer_answer`, for the job and the memory that the hello names.
    VERB_OFFER = 7,
    VERB_CHOOSE = 8, // the job is coming here, if it fits, though only for NVML so far
    VERB_CLAIM = 9   // the same for CUDA, so its room is held for it
};

enum inquiry_flags {
    // Set by a server with --upstream: the inquirer is one of its tenants, and has only that one's
    // part.
    INQUIRY_OWN_PARTY = 1
};

struct inquiry {
    uint32_t version; // keeps its place in every version
    uint32_t verb;
    uint32_t flags;
    uint32_t client; // the ID that the verb acts on
};

static inline bool verb_is_for_placement(uint32_t verb)
{
    return verb >= VERB_OFFER && verb <= VERB_CLAIM;
}

enum presence {
    JOB_IS_NEW,
    JOB_WAS_HERE, // lately, or it has only NVML clients here
    JOB_RUNS_HERE
};

// What one of several servers can do for a job.
struct offer {
    uint64_t server; // the same at all of its addresses
    uint64_t rank;   // its free GPU memory, roughly; the same for processes that start together
    uint32_t presence;
    uint32_t unused;
};

struct offer_answer {
    struct offer offer;
    char lack[232]; // why the job does not fit, with no remedy; empty if it does
};
