// Which streams may be capturing. A capture begins on one stream, and spreads to those that wait
// for its events. The client never claims that a stream captures: it asks the driver about those
// that may. Unless it says otherwise, everything here needs the state lock.
#pragma once
#include "client/state/streams.h"

#define ANY_CAPTURE UINT64_MAX

// These three take the state lock. They go around the call that begins a capture, and after the
// one that ended it.
struct capture *capture_open(CUstream origin, CUstreamCaptureMode mode);
CUresult capture_settle(struct capture *capture, CUstream origin, CUresult result);
void capture_close(CUstream origin);

void captures_close_all(const struct context *context);

// The capture that calls on the stream may go into, or zero. The stream may be null.
uint64_t capture_of(const struct stream *stream);

bool capture_is_open(uint64_t capture);

// The stream, which may be null, waits for an event of that capture.
void capture_join(struct stream *stream, uint64_t capture);

// Some stream may have joined a capture in a way that is not tracked.
void captures_lose_track(void);

// Whether the driver may refuse this thread's waits and allocations, whatever their stream.
bool captures_restrict_thread(void);

// Needs no lock.
bool captures_are_open(void);
