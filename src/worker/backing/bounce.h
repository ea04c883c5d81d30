// Copies from the GPU into memory that is not pinned, on many threads. The driver's own such copy
// has a tenth of the speed, and pinning costs twice before a checkpoint, which must undo it.
#pragma once
#include "worker/backing/gpus.h"

// Of FRAME_BYTES.
struct bounce {
    char *to;
    CUdeviceptr from;
};

// The context must be current.
CUresult bounce_out(CUcontext context, const struct bounce *bounces, size_t count);
