// Fences (see wire/notes.h) come from a block of pinned memory that each context has for them.
#pragma once
#include "client/state.h"

// Takes one of the current context's. Its word is null if none can be had. Takes the state lock.
struct fence fence_take(void);

// The block goes with the context. Needs the state lock.
void fences_drop_all(struct context *context);

static inline bool fence_is_done(struct fence fence)
{
    return (int32_t)(*fence.word - fence.value) >= 0;
}

// Whether the driver would accept a stream's wait for the word, or its write. Takes the state lock.
bool is_fence(CUdeviceptr address);

// Has the stream write the fence when it gets there, and the gateway then fetch `download`.
CUresult fence_follow(struct fence fence, CUstream stream, struct span download);
