// One call on its way to the worker: begin it, put its arguments, send it, take its outputs, end
// it.
#pragma once
#include "client/rpc/connection.h"
#include "client/state/state.h"
#include "client_calls.h"
#include "protocol/channel.h"

struct call {
    struct thread *thread; // the caller; in a shared library each use of `this_thread` is a call
    enum call_number number;
    CUresult refusal; // set by a codec: the call fails without being sent
    CUstream stream;
    CUevent event;
    CUfunction function;
    bool may_defer;        // its own arguments are good; the stream and event are checked later
    bool only_if_captured; // so far the driver has accepted such a call only in a capture
    uint64_t outline; // of a launch: all that a graph keeps of it but the arguments and the grid
    uint64_t launch_kind; // its call, and which attributes it has
    bool starts_connection;
    bool deferred; // these say what became of it
    bool may_be_captured;
    bool is_captured; // surely, in a sound capture
    struct reader reply;
    struct message message;
    struct message answer;
};

// What host memory does around each call that is sent, for as long as `users` is not zero.
struct call_hook {
    _Atomic unsigned users;
    void (*before)(const struct call *call);
    void (*after)(const struct call *call, CUresult result);
};

extern struct call_hook call_hook;

// Runs after each failure of a call that waited, once the program watches the driver's log.
extern void (*_Atomic call_fetch_logs)(void);

// Runs before each call that is sent, once there has been a spare allocation.
extern void (*_Atomic call_release_spares)(const struct call *call);

static inline void call_begin(struct call *call, enum call_number number)
{
    memset(call, 0, offsetof(struct call, message));
    call->thread = &this_thread;
    call->number = number;
    message_init(&call->message);
    message_init(&call->answer);
    call->message.size = sizeof(struct request_header);
}

// The error with which the call fails before it is sent, if any. Else the thread has a channel.
CUresult call_admit(struct call *call);

// Queues the call or waits for it, as its traits and the state allow.
CUresult call_send(struct call *call);

// The same for a call whose reply is remembered, and so may not have to be sent.
CUresult call_recall(struct call *call);

static inline CUresult call_end(struct call *call, CUresult result)
{
    if (call->message.bytes != call->message.local)
        message_release(&call->message);
    if (call->answer.bytes != call->answer.local)
        message_release(&call->answer);
    return result;
}

// Frees the thread's channel and context stack when it ends.
void thread_watch_exit(void);
