// What the client knows about the driver's objects, and the lock that guards it. Nothing in this
// folder sends a call.
//
// The state lock covers every table of the client unless a file says otherwise. It is never held
// over a round trip or a callback, and no other lock is taken under it. A record is dropped before
// the call that destroys its object is sent, since the driver reuses addresses.
#pragma once
#include <assert.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "base/numbers.h"
#include "protocol/call_traits.h"
#include "protocol/cuda_api.h"

// A word of host memory that a stream sets to `value` when it gets to some place.
struct fence {
    _Atomic uint32_t *word;
    uint32_t value;
};

static inline bool fence_is_reached(struct fence fence)
{
    return (int32_t)(*fence.word - fence.value) >= 0;
}

// In a correlation: the copies of this call are the parts of one, whose host memory is pageable.
#define CORRELATION_PAGEABLE (1U << 31)

struct thread {
    struct context *context; // the top of its stack
    struct context **below;
    size_t depth;
    struct channel *channel;
    struct stream *own_stream; // its per-thread stream, in the context where it last used one
    bool has_own_stream;       // the worker's thread keeps something for this one
    struct fence record_fence; // for the event that it is recording
    uint32_t correlation;      // of the call that it is in, if a profiler observes that
    uint8_t capture_mode;
    bool per_thread_stream; // inside a _ptsz or _ptds entry point
    bool in_callback;
    bool holds_state_lock; // only for assertions
};

// What remembered replies depend on.
struct clocks {
    uint64_t changes; // to any of them, counted from 1
    uint64_t scopes[SCOPE_COUNT];
};

extern _Thread_local struct thread this_thread;
extern pthread_mutex_t state_mutex;
extern struct clocks clocks;

static inline void state_note_lock(bool is_held)
{
    assert(this_thread.holds_state_lock != is_held);
#ifndef NDEBUG
    this_thread.holds_state_lock = is_held;
#endif
    (void)is_held;
}

static inline void state_lock(void)
{
    state_note_lock(true);
    pthread_mutex_lock(&state_mutex);
}

static inline void state_unlock(void)
{
    state_note_lock(false);
    pthread_mutex_unlock(&state_mutex);
}

// Makes the replies remembered in the scope stale.
static inline void scope_change(enum scope scope)
{
    assert(this_thread.holds_state_lock);
    clocks.scopes[scope]++;
    clocks.changes++;
}

// Keeps culvert's own calls from spoiling a capture. Returns the mode to put back.
static inline uint8_t capture_mode_relax(void)
{
    uint8_t mode = this_thread.capture_mode;
    this_thread.capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    return mode;
}

// Logs, the first time, that a function or an option is not supported.
CUresult refuse_once(atomic_flag *said, const char *name, const char *reason);

#define REFUSE(name, reason)                                                                       \
    __extension__({                                                                                \
        static atomic_flag said = ATOMIC_FLAG_INIT;                                                \
        refuse_once(&said, name, reason);                                                          \
    })
