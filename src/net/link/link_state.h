// What the owner's thread and a link's other threads share.
#pragma once
#include "net/link/transfers.h"
#include "net/link/wakeup.h"

struct link_state {
    // The first greeting settles these, before any bulk subflow starts. `dial` never changes.
    struct link_options options;
    int64_t ping_ns;           // the longest that a live end stays quiet on subflow 0
    int64_t silence_ns;        // after which a connection is given up
    _Atomic int64_t outage_ns; // from the last sign of life to the link's end

    struct wakeup wakeup; // the owner's
    struct transfers outgoing, incoming;
    atomic_bool stopped; // by the first failure

    pthread_mutex_t lock; // guards the rest
    pthread_cond_t thread_ended;
    unsigned threads;
    char failure[LINK_PROBLEM_BYTES + 100]; // constant once stopped
    char dial_problem[LINK_PROBLEM_BYTES];
};

bool link_state_open(struct link_state *link_state, const struct link_options *options);
void link_state_close(struct link_state *link_state);

// Takes the smaller of each option and the peer's.
void link_state_agree(struct link_state *link_state, const struct greeting *greeting);

// Only the first failure counts.
__attribute__((format(printf, 2, 3))) void link_state_fail(struct link_state *link_state,
                                                           const char *format, ...);
void link_state_fail_on_garbage(struct link_state *link_state, const char *what);
void link_state_fail_on_outage(struct link_state *link_state, const char *what_was_lost);
void link_state_fail_on_memory(struct link_state *link_state);

// Fails the link if it cannot. The thread's last act is link_state_leave().
void link_state_start_thread(struct link_state *link_state, const char *name, void *(*run)(void *),
                             void *argument);
void link_state_leave(struct link_state *link_state);
void link_state_await_threads(struct link_state *link_state);

// Blocks. NULL on failure, and a final one fails the link.
struct transport *link_state_dial(struct link_state *link_state, unsigned subflow);
