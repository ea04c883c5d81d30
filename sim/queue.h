// Runs the work of each stream on a thread of its own, in the order that CUDA promises.
#pragma once
#include "context.h"
#include "work.h"

struct queued {
    struct queued *next;
    uint64_t ticket; // rises across all streams
    struct work *work;
    struct tool_record *record; // if a tool wants one
};

// A stream that was destroyed finishes its work, and then serves as a new one with the same thread.
struct CUstream_st {
    struct object object;
    CUcontext context;
    unsigned flags;
    int priority;
    uint64_t thread_id; // non-zero for a per-thread default stream
    CUgraph capture;    // the graph that it is recording into
    struct node_set *capture_tails;

    struct queued *head; // stays in place while it runs
    struct queued *tail;
    bool has_thread;
    pthread_cond_t given_work;
    CUstream next_known;
};

// An idle stream that is no handle yet.
CUstream queue_find_unused(void);

// Takes the work over.
void queue_push(CUstream stream, struct work *work);

struct position queue_position(CUstream stream);

// The legacy stream's position takes in the earlier work of the blocking streams.
bool queue_has_reached(struct position position);

bool queue_is_empty(void); // all of them

// These release the lock while they wait.
void queue_await(struct position position);
void queue_await_context(CUcontext context);

// For work that polls: sleeps a moment, or returns false if the context has faulted or is ending.
bool queue_keep_waiting(CUcontext context);
