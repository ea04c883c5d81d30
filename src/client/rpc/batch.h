// Asks several things in one round trip. A batch only fills the client's memory: whatever fails in
// it is left to a single call, so that errors and log messages come where the program expects them.
#pragma once
#include "client/rpc/call.h"
#include "protocol/batch.h"

struct batch {
    size_t count;
    size_t step_start;   // of the latest step's arguments
    uint64_t changes;    // clocks.changes when it was sent
    bool saw_settings;   // it ran after every cvSetAttribute that had returned
    uint64_t handle;     // the latest that a step gave, while the answers are read
    struct reader steps; // those whose answers are not yet read
    struct call call;
};

struct batch_answer {
    enum call_number call;
    struct reader arguments;
    struct reader outputs;
};

void batch_begin(struct batch *batch);

// Starts a step. Its arguments go to the returned message, just as its stub would put them.
struct message *batch_add(struct batch *batch, struct batch_step step);

// Takes the state lock. After a failure there are no answers.
void batch_send(struct batch *batch);

// The next step that succeeded; false after the last.
bool batch_next(struct batch *batch, struct batch_answer *answer);

void batch_end(struct batch *batch);

// Notes that the calling thread has queued a cvSetAttribute, which a batch of another thread would
// not wait for. Needs the state lock.
void batch_note_queued_setting(void);
