// The records of streams. One without a record works too, by round trips.
#pragma once
#include "client/state/contexts.h"

static inline bool stream_is_per_thread(CUstream handle)
{
    return handle == CU_STREAM_PER_THREAD || (!handle && this_thread.per_thread_stream);
}

static inline bool stream_is_legacy(CUstream handle)
{
    return handle == CU_STREAM_LEGACY || (!handle && !this_thread.per_thread_stream);
}

// Like the handle, but different for the default streams of each context and thread.
static inline uintptr_t stream_identity(CUstream handle)
{
    uintptr_t context = (uintptr_t)this_thread.context;
    return stream_is_per_thread(handle) ? hash_word(context, (uintptr_t)&this_thread)
           : stream_is_legacy(handle)   ? context
                                        : (uintptr_t)handle;
}

// These need the state lock. The default streams are those of the current context and this thread.
struct stream *stream_find(CUstream handle);
void stream_drop(CUstream handle);
void stream_drop_own(void);
void streams_drop_all(struct context *context);

// Adds the record of a stream that `result` says was made. Returns `result`.
CUresult stream_track(CUresult result, const CUstream *handle, unsigned flags,
                      struct context *context);
