// Fences (see protocol/memory_commands.h) come from a block of pinned memory that each context has.
#pragma once
#include "client/state/contexts.h"

// Takes one of the current context's. Its word is null if none can be had. Takes the state lock.
struct fence fence_take(void);

// The block goes with the context. Needs the state lock.
void fences_drop_all(struct context *context);

// Has the stream write the fence when it gets there, and tells the gateway what that stands for.
CUresult fence_follow(struct fence fence, CUstream stream, uint32_t command, struct span bytes);

// cuEventRecord. If the worker is remote, a fence may let queries be answered here.
CUresult event_record(CUevent handle, CUstream stream);
