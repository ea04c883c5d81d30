// Passes the driver's callbacks to a thread of the client, and blocks until they have run there.
#pragma once
#include <stdbool.h>

bool callbacks_connect(int channel_file);

// Set while the worker makes calls of its own that are meant to fail, to keep them out of the
// program's log callbacks.
extern _Thread_local bool callbacks_skip_logs;

// A CUhostFn whose argument is the client's number for the callback.
void relay_host_function(void *callback);
