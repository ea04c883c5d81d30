// What the owner's thread and a link's other threads share.
#pragma once
#include "link/bell.h"
#include "link/transfers.h"

struct hub {
    // The first greeting settles these, before any bulk strand starts. `dial` never changes.
    struct link_options options;
    int64_t ping_ns;           // the longest that a live end stays quiet on strand 0
    int64_t silence_ns;        // after which a connection is given up
    _Atomic int64_t outage_ns; // from the last sign of life to the link's end

    struct bell bell; // the owner's
    struct transfers outgoing, incoming;
    atomic_bool stopped; // by the first failure

    pthread_mutex_t lock; // guards the rest
    pthread_cond_t thread_ended;
    unsigned threads;
    char failure[LINK_PROBLEM_BYTES + 100]; // constant once stopped
    char dial_problem[LINK_PROBLEM_BYTES];
};

bool hub_open(struct hub *hub, const struct link_options *options);
void hub_close(struct hub *hub);

// Takes the smaller of each option and the peer's.
void hub_agree(struct hub *hub, const struct greeting *greeting);

// Only the first failure counts.
__attribute__((format(printf, 2, 3))) void hub_fail(struct hub *hub, const char *format, ...);
void hub_fail_on_garbage(struct hub *hub, const char *what);
void hub_fail_on_outage(struct hub *hub, const char *what_was_lost);
void hub_fail_on_memory(struct hub *hub);

// Fails the link if it cannot. The thread's last act is hub_leave().
void hub_start_thread(struct hub *hub, const char *name, void *(*run)(void *), void *argument);
void hub_leave(struct hub *hub);
void hub_await_threads(struct hub *hub);

// Blocks. NULL on failure, and a final one fails the link.
struct conduit *hub_dial(struct hub *hub, unsigned strand);
