#pragma once
#include "client/state.h"

static inline bool stream_is_per_thread(CUstream handle)
{
    return handle == CU_STREAM_PER_THREAD || (!handle && this_thread.per_thread_stream);
}

static inline bool stream_is_legacy(CUstream handle)
{
    return handle == CU_STREAM_LEGACY || (!handle && !this_thread.per_thread_stream);
}

// Like the handle, but different for each thread's own stream.
static inline uintptr_t stream_identity(CUstream handle)
{
    return stream_is_per_thread(handle) ? (uintptr_t)&this_thread : (uintptr_t)handle;
}

// These need the state lock. The default streams are those of the current context and this thread.
struct stream *stream_find(CUstream handle);
void streams_drop_all(struct context *context);

// Records that the stream was idle at some time after the work clock read `work`.
void stream_note_idle(CUstream handle, uint64_t work);

// Whether a small upload would start at once, and only later calls could see what it writes.
bool upload_needs_no_wait(CUstream handle, struct span target);

// Records such an upload, sent when the work clock read `work`. Waiting for the stream needs no
// round trip while it has nothing else.
void stream_note_upload(CUstream handle, uint64_t work);

// Adds the record of a stream that `result` says was made. Returns `result`.
CUresult stream_track(CUresult result, const CUstream *handle, unsigned flags,
                      struct context *context);

// Whether calls on the stream go into a graph now.
bool stream_is_capturing(CUstream handle);
