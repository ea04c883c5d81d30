// The driver that the worker has loaded.
#pragma once
#include "worker_calls.h"

// The legacy or the per-thread variants, whichever the call being served asked for. A function that
// the driver lacks returns CUDA_ERROR_NOT_SUPPORTED.
extern _Thread_local const struct driver *driver;

// Returns NULL, or why it failed.
const char *driver_load(const char *path);

void driver_select(bool per_thread_stream);

// For a layer that stands between the worker's calls and the driver: it copies both tables, puts
// its own functions in them, and calls its copy of the variant in use. Do so before any thread
// starts.
struct driver *driver_table(bool per_thread_stream);
extern _Thread_local bool driver_is_per_thread;
