// The records of contexts. They are never freed, since any thread may still have one current.
#pragma once
#include "client/state/progress.h"

#define EVENT_POOLS 4 // one for each mix of the blocking and no-timing flags
#define EVENT_BATCH_LIMIT 128

struct event_pool {
    CUevent spare[EVENT_BATCH_LIMIT];
    unsigned count;
    unsigned last_batch;
};

#define STREAM_POOLS 8
#define STREAM_BATCH_LIMIT 32

struct stream_pool {
    CUstream spare[STREAM_BATCH_LIMIT];
    unsigned count;
    unsigned flags;
    int priority;
};

struct context {
    struct context *next; // among those that have not been destroyed
    CUcontext handle;
    CUdevice device;
    uint32_t number; // counted from 1
    bool primary;
    bool green;
    atomic_bool usable;      // started, and not ended since
    atomic_bool destroyed;   // for good, which a primary context never is
    atomic_bool synchronous; // CU_CTX_SYNC_MEMOPS is set
    int references;          // retains of a primary context, or attachments of another
    struct stream legacy;
    struct context_progress progress;
    struct span fence_words;
    struct fences *_Atomic fences;
    struct event_pool event_pools[EVENT_POOLS];
    struct stream_pool stream_pools[STREAM_POOLS];
    unsigned streams_made;
    struct staging *idle_staging;
    _Atomic unsigned staging_count;
    struct pointer_answers *common_answers[3]; // for plain, pinned and managed memory
};

// These need the state lock. A new record replaces any that the handle had.
struct context *context_find(CUcontext handle);
struct context *context_add(CUcontext handle, CUdevice device);

// The usable context after this one, or the first after NULL. The lock may be let go in between.
struct context *context_next(struct context *previous);

// Whether the address is one of the current context's fences. Takes the state lock.
bool is_fence(CUdeviceptr address);
