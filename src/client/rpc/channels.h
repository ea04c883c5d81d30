// Each thread's channel. A channel outlives its thread and goes to the next one.
#pragma once
#include "client/state/state.h"
#include "protocol/channel.h"

struct channel {
    struct channel_end end;
    unsigned number;
    struct channel *next_idle;
    uint64_t tenancy;   // differs for each thread that has had a channel
    uint64_t caught_up; // how many deferred calls it had carried at its last reply
    uint64_t
        followed[CHANNEL_LIMIT]; // for each other channel, the latest number that this one follows
};

// For each channel, under the state lock. They stand together since most calls read them all.
struct channel_progress {
    uint64_t deferred; // how many deferred calls it has carried
    uint64_t blocking; // the number of the last one that is ordered with the legacy stream
    struct channel *channel;
};

extern struct channel_progress channel_progress[CHANNEL_LIMIT];
extern unsigned channel_count;

// How a thread waits for the worker's reply, and how one waits for work.
extern struct wait_policy reply_wait;
extern struct wait_policy idle_wait;

void channels_start(void);

// Give the calling thread a channel, and take it back. Both take the state lock.
CUresult channel_acquire(void);
void channel_release(void);

// Sleeps while the worker is far behind, since polling would slow the cores that it runs on.
void channel_doze_through_backlog(struct channel *channel);

// Makes a channel's shared memory and sends it to the worker.
bool channel_connect(struct channel_end *end, enum channel_role role, unsigned number);
