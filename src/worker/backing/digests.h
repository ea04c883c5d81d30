// Digests of GPU memory, which the GPU makes some twenty times as fast as the bus could copy it.
// They tell which frames have changed since they were last copied out.
#pragma once
#include "worker/backing/store.h"

// These need the blocks' lock.

// Takes a few MiB in the current context, while there is room. None may be left when they are used.
void digests_prepare(CUdevice device);

// One for each frame of the spans, in order, for free(). Null if they cannot be made.
struct digest *digests_make(CUdevice device, const struct span *spans, size_t count);

void digests_forget_context(CUcontext context);
