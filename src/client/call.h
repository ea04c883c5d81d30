// One call on its way to the worker: begin it, put its arguments, send it, take its outputs, end
// it.
#pragma once
#include "client/connection.h"
#include "client/state.h"
#include "client_calls.h"
#include "wire/channel.h"

struct call {
    struct thread *thread; // the caller; in a shared library each use of `this_thread` is a call
    enum call_number number;
    CUresult refusal; // set by a codec: the call fails without being sent
    CUstream stream;
    CUevent event;
    CUfunction function;
    bool
        may_defer; // its own arguments are known to be good; the stream and event are checked later
    bool starts_connection;
    bool deferred; // what became of it
    struct reader reply;
    struct message message;
    struct message answer;
};

static inline void call_begin(struct call *call, enum call_number number)
{
    memset(call, 0, offsetof(struct call, message));
    call->thread = &this_thread;
    call->number = number;
    message_init(&call->message);
    message_init(&call->answer);
    call->message.size = sizeof(struct request_header);
}

// Answers from memory, queues the call, or waits for it, as its traits and the state allow.
CUresult call_send(struct call *call);

static inline CUresult call_end(struct call *call, CUresult result)
{
    if (call->message.bytes != call->message.local)
        message_release(&call->message);
    if (call->answer.bytes != call->answer.local)
        message_release(&call->answer);
    return result;
}
