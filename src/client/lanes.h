// Each thread's lane. A lane outlives its thread and goes to the next one.
#pragma once
#include "client/state.h"
#include "wire/lane.h"

struct lane {
    struct lane_end end;
    unsigned number;
    struct lane *next_idle;
    uint64_t tenancy;         // differs for each thread that has had a lane
    struct stream own_stream; // the thread's per-thread stream
    bool own_stream_used;
    uint64_t caught_up;            // how many deferred calls it had carried at its last reply
    uint64_t followed[LANE_LIMIT]; // for each other lane, the latest number that this one follows
};

// For each lane, under the state lock. They stand together since most calls read them all.
struct lane_progress {
    uint64_t deferred; // how many deferred calls it has carried
    uint64_t blocking; // the number of the last one that is ordered with the legacy stream
    struct lane *lane;
};

extern struct lane_progress lane_progress[LANE_LIMIT];
extern unsigned lane_count;

// How a thread waits for the worker's reply, and how one waits for work.
extern struct patience reply_patience;
extern struct patience idle_patience;

void lanes_start(void);

// Gives the calling thread a lane. Takes the state lock.
CUresult lane_acquire(void);

// Sleeps while the worker is far behind, since polling would slow the cores that it runs on.
void lane_doze_through_backlog(struct lane *lane);

// Makes a lane's shared memory and sends it to the worker.
bool lane_connect(struct lane_end *end, enum lane_role role, unsigned number);

// Frees the thread's lane and context stack when it ends.
void thread_watch_exit(void);
