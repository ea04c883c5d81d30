// Stream capture. Each check that fails also invalidates the captures in its way.
#pragma once
#include "call.h"

struct work;

// Whether the stream may take work now, to run or to record.
CUresult capture_check(CUstream stream);

// For calls that cannot be recorded.
CUresult capture_forbid_on_stream(CUstream stream);
CUresult capture_forbid_on_event(CUevent event);
CUresult capture_forbid_in_context(CUcontext context);

// For calls such as allocation, which the capture modes govern.
CUresult capture_forbid_unsafe_call(void);

void capture_add(CUstream stream, struct work *work);
void capture_record_event(CUstream stream, CUevent event);
CUresult capture_wait_event(CUstream stream, CUevent event);

// For a stream that is being destroyed.
void capture_leave(CUstream stream);
