// The driver that the worker has loaded.
#pragma once
#include "worker_calls.h"

// The legacy or the per-thread variants, whichever the call being served asked for. A function that
// the driver lacks returns CUDA_ERROR_NOT_SUPPORTED.
extern _Thread_local const struct driver *driver;

// Returns NULL, or why it failed.
const char *driver_load(const char *path);

void driver_select(bool per_thread_stream);
