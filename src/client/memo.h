// Remembered replies. A key holds the clocks that its reply depends on, so a stale one is simply
// never asked for again; the table is emptied when it is full.
#pragma once
#include "client/batch.h"

struct memo_key {
    uint64_t stamp;   // the call, the context and the clocks
    uint64_t changes; // clocks.changes when the stamp was made
    const void *bytes;
    size_t size;
};

// The state lock must be held. `salt` is whatever else the reply depends on.
struct memo_key memo_key_make(enum call_number call, enum scope scope, uint64_t salt,
                              const void *bytes, size_t size);

enum recall {
    RECALL_FOUND,   // the call's `reply` is ready
    RECALL_MISSING, // the reply can be stored under `key`
    RECALL_BARRED,  // replies may not be reused now
};

// Looks for the reply to a call whose arguments are complete, and may fetch it along with others.
// Takes the state lock.
enum recall memo_recall(struct call *call, struct memo_key *key);

// The state lock must be held.
bool memo_has(const struct memo_key *key);

// Does nothing if something changed since the key was made. Takes the state lock.
void memo_store(const struct memo_key *key, const void *reply, size_t size);

// For a call of the device scope, or one about `function`. The state lock must be held.
void memo_keep_answer(const struct batch *batch, const struct batch_answer *answer,
                      CUfunction function);
