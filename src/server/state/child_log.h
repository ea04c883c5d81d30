// Workers and gateways write to a pipe that never blocks them, and the manager logs what it reads
// there as text. The pipe has a name in the run folder, so a later manager reads on.
#pragma once
#include "server/state/loop.h"

struct child_log {
    const char *tenant; // whose processes write to it; null for gateways that have none yet
    int ends[2];
    int64_t period_ends;
    unsigned lines; // in this period
    size_t size;
    char partial[1024];
};

// False with errno set on failure. Its children get ends[1].
bool child_log_open(struct child_log *log, const char *tenant);

// Logs what is there now.
void child_log_read(struct child_log *log);
