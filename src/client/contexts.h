#pragma once
#include "client/state.h"

// Both need the state lock. A new record replaces any that the handle had.
struct context *context_find(CUcontext handle);
struct context *context_add(CUcontext handle, CUdevice device);

// Drops what the client knows of a context's objects, and runs the runtime's destructors.
void context_before_end(struct context *context);

// Frees the host memory that the context had pinned.
void context_after_end(struct context *context);

// The error that the driver gives for want of a working current context, if any.
CUresult context_check_current(void);

// Waits for a context that need not be current, as the driver does before it unpins memory.
// During a capture it does nothing, since a wait would break the capture.
CUresult context_drain(struct context *context);

// cuMemHostUnregister in the worker, in the context that registered the memory.
CUresult context_unregister_host(struct context *context, uint64_t device_start);

// Reads the state of a primary context again. `change` counts references that green contexts hold.
void primary_context_refresh(CUdevice device, int change);
