// Remembered replies. A key holds the clocks that its reply depends on, so a stale one is simply
// never asked for again; the table is emptied when it is full.
#pragma once
#include "client/rpc/batch.h"
#include "client/state/functions.h"

struct cache_key {
    uint64_t stamp;   // the call, the context and the clocks
    uint64_t changes; // clocks.changes when the stamp was made
    const void *bytes;
    size_t size;
};

// The state lock must be held. `salt` is whatever else the reply depends on.
struct cache_key cache_key_make(enum call_number call, enum scope scope, uint64_t salt,
                                const void *bytes, size_t size);

// These three need the state lock. The second gives the call its reply.
bool cache_has(const struct cache_key *key);
bool cache_fetch(const struct cache_key *key, struct call *call);

// For a reply that any setting of the function may change. Needs the state lock.
uint64_t salt_for_settings(const struct function *function);

// False if replies about the function may not be reused now.
bool salt_for_function(enum call_number call, struct reader arguments,
                       const struct function *function, uint64_t *salt);

// These do nothing if something changed since the key was made. The first takes the state lock.
void cache_store(const struct cache_key *key, const void *reply, size_t size);
void cache_store_locked(const struct cache_key *key, const void *reply, size_t size);

// For a call of the device scope, or one about `function`. The state lock must be held.
void cache_keep_answer(const struct batch *batch, const struct batch_answer *answer,
                       CUfunction function);
