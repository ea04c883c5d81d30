// The manager admits clients and gives each a worker. It never loads the driver, and keeps no
// client's socket once a worker has it.
#pragma once
#include "server/state/listener.h"
#include "server/state/workers.h"

struct manager_options {
    struct listener listeners[LISTENER_LIMIT];
    size_t listener_count;
    struct backend backend;
    struct session_terms terms;
    uint64_t cache_bytes; // for a tenant whose section does not say
    unsigned warm_workers;
    int64_t suspend_idle_ns; // zero is never
    const char *config;      // its path, or null
    bool confines;
    pid_t private_to; // if not 0, the manager ends once this program and its descendants have
};

// Blocks the signals that stop the manager. Call it before opening the listeners, so that a signal
// in between cannot leave their files behind.
void manager_hold_signals(bool reloads);

// Serves until it is told to stop, then closes the listeners. It ends the workers too, unless a
// second SIGTERM cuts its draining short.
bool manager_run(struct manager_options *options);
