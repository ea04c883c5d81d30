// What the client knows about the driver's objects, and the lock that guards it.
//
// The state lock covers every table of the client unless a file says otherwise. It is never held
// over a round trip or a callback, and no other lock is taken under it. A record is dropped before
// the call that destroys its object is sent, since the driver reuses addresses.
#pragma once
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "base/numbers.h"
#include "wire/call_traits.h"
#include "wire/cuda_api.h"

#define EVENT_POOLS 4 // one for each mix of the blocking and no-timing flags
#define EVENT_BATCH_LIMIT 32

struct fence {
    _Atomic uint32_t *word;
    uint32_t value;
};

struct stream {
    struct context *context;
    uint64_t last;    // the sequence of its latest deferred call
    uint64_t idle_at; // the work clock at which it was last found idle, or zero
    // The work clock at which its only work was small uploads that need no waiting for, or zero.
    uint64_t uploading_at;
    uint64_t alone_at; // the work clock at which it held all of its context's work, or zero
    bool blocking;     // it is ordered with the legacy stream
    bool capturing;    // a capture began on it
};

struct event {
    struct context *context;
    uint64_t last;        // the sequence of the latest deferred call that names it
    uint64_t recorded;    // that of its latest deferred record
    uint64_t complete_at; // the untracked clock at which it was last found complete, or zero
    bool captured;        // its latest record may be part of a capture
    bool timed;
    struct fence fence; // that is written just before its latest record, if there is one
    uint64_t fence_at;  // the untracked clock at that record
    int64_t ask_after;  // a fault would leave the fence unwritten, so then the driver is asked
};

struct event_pool {
    CUevent spare[EVENT_BATCH_LIMIT];
    unsigned count;
    unsigned last_batch;
};

// Never freed, since any thread may still have it current.
struct context {
    CUcontext handle;
    CUdevice device;
    uint32_t number; // counted from 1
    bool primary;
    atomic_bool usable;      // started, and not ended since
    atomic_bool destroyed;   // for good, which a primary context never is
    atomic_bool synchronous; // CU_CTX_SYNC_MEMOPS is set
    int references;          // retains of a primary context, or attachments of another
    bool green;
    uint64_t idle_at; // the work clock at which all its work was last found finished, or zero
    bool busy;        // it may have work outstanding
    struct stream legacy;
    bool blocking_work_is_ahead; // a blocking stream has had work since the legacy stream last did
    // With a remote worker: the work clock at the last call that may wait for the program, and its
    // stream; null if there are several.
    uint64_t suspected_at;
    CUstream suspect;
    struct fences *_Atomic fences;
    struct event_pool event_pools[EVENT_POOLS];
    struct staging *idle_staging;
    _Atomic unsigned staging_count;
    struct pointer_answers *common_answers[3]; // for plain, pinned and managed memory
};

struct thread {
    struct context *context; // the top of its stack
    struct context **below;
    size_t depth;
    struct channel *channel;
    struct fence record_fence; // for the event that it is recording
    uint8_t capture_mode;
    bool per_thread_stream; // inside a _ptsz or _ptds entry point
    bool in_callback;
};

// Each counts from 1.
struct clocks {
    uint64_t work;      // calls that may have started work
    uint64_t untracked; // those among them that may have recorded any event
    uint64_t changes;   // changes to anything that a remembered reply depends on
    uint64_t scopes[SCOPE_COUNT];
};

extern _Thread_local struct thread this_thread;
extern pthread_mutex_t state_mutex;
extern struct clocks clocks;

// Captures open or beginning. While there are any, every call waits.
extern _Atomic int open_captures;

static inline void state_lock(void)
{
    pthread_mutex_lock(&state_mutex);
}

static inline void state_unlock(void)
{
    pthread_mutex_unlock(&state_mutex);
}

// Makes the replies remembered in the scope stale. The lock must be held.
static inline void scope_change(enum scope scope)
{
    clocks.scopes[scope]++;
    clocks.changes++;
}

// These three need the lock.
void context_set_busy(struct context *context, bool busy);
void context_note_idle(struct context *context, uint64_t work); // some time after that reading
bool any_context_is_busy(void);

// Sleeps while no context is busy, and then returns the work clock.
uint64_t await_outstanding_work(void);

// Logs, the first time, that a function or an option is not supported.
CUresult refuse_once(atomic_flag *said, const char *name, const char *reason);

#define REFUSE(name, reason)                                                                       \
    __extension__({                                                                                \
        static atomic_flag said = ATOMIC_FLAG_INIT;                                                \
        refuse_once(&said, name, reason);                                                          \
    })
