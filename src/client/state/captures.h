// Which streams may be capturing. A capture begins on one stream, and spreads to those that wait
// for its events. It is *sound* until something happens that might have spoilt it, or that the
// client cannot follow; from then on the driver is asked. Unless it says otherwise, everything here
// needs the state lock.
#pragma once
#include "client/state/streams.h"

#define ANY_CAPTURE UINT64_MAX

struct capture {
    struct capture *next;
    uint64_t id;
    uintptr_t origin; // zero until it has begun
    const struct context *context;
    const struct thread *thread;
    CUstreamCaptureMode mode;
    bool is_doubtful;
    // Equal for captures of the same deferred calls, whatever their kernels' arguments; zero once
    // any call in it has waited.
    uint64_t outline;
    uint64_t nodes_clock; // when it began
    bool is_chain;        // it has only deferred launches, all in its first stream
    size_t chain_length;
    bool has_own_id; // the program sees the client's id for it, and never the driver's
    // Once the driver has been asked.
    cuuint64_t drivers_id;
    CUgraph graph;
    unsigned named_nodes; // by placeholders
};

// These three take the state lock. They go around the call that begins a capture, and after the
// one that ended it. `would_begin` tells whether the driver is sure to accept the stream, and the
// last returns the capture's outline.
struct capture *capture_open(CUstream origin, CUstreamCaptureMode mode, bool *would_begin);
CUresult capture_settle(struct capture *capture, CUstream origin, CUresult result);
uint64_t capture_close(CUstream origin);

// The open capture after that one, or the first after null.
struct capture *capture_next(const struct capture *capture);

void captures_close_all(const struct context *context);

// The capture that calls on the stream may go into, or zero. The stream may be null.
uint64_t capture_of(const struct stream *stream);

bool capture_is_open(uint64_t capture);

// Null unless that capture is open and sound.
struct capture *capture_if_sound(uint64_t capture);

// Zero if it is null or unsound, or its nodes may have been changed by hand.
uint64_t capture_outline(const struct capture *capture);

void captures_doubt(void);

// The stream, which may be null, waits for an event of that capture.
void capture_join(struct stream *stream, uint64_t capture);

// Some stream may have joined a capture in a way that is not tracked.
void captures_lose_track(void);

// Whether the driver may refuse this thread's waits and allocations, whatever their stream.
bool captures_restrict_thread(void);

// Needs no lock.
bool captures_are_open(void);
