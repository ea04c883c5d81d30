#pragma once
#include "queue.h"

// Checks a handle, and turns a default stream's into the stream that it means for this call.
CUresult stream_resolve(const struct call *call, CUstream *stream);

// Queues the work, or records it if the stream is capturing. Takes it over even on failure.
CUresult stream_submit(CUstream stream, struct work *work);

// Both of the above.
CUresult stream_give(const struct call *call, CUstream stream, struct work *work);

CUstream stream_legacy(CUcontext context);
