// Waits and queries, which need no round trip where the state proves their answer.
#pragma once
#include "client/state/progress.h"

CUresult stream_await(CUstream handle, enum news news);
CUresult event_await(CUevent handle, enum news news);
CUresult context_await(void); // the current one

// Waits for an event of culvert's own, so that nothing is owed but the wait itself.
CUresult event_await_own(CUevent handle);

// Waits for the work of every context, as the driver does before it unpins memory. It leaves
// captures as that would.
CUresult contexts_drain(void);

// Whether calls on the stream go into a graph now.
bool stream_is_capturing(CUstream handle);

// Whether the stream is known not to capture, and no capture restricts the calling thread.
bool stream_is_clear_of_captures(CUstream handle);

// While it is not zero, some host memory is brought up to date only by replies. So a fence does
// not stand for an event's completion.
extern _Atomic unsigned memory_needs_replies;
