// Passes the driver's callbacks to a thread of the client, and blocks until they have run there.
#pragma once
#include <stdbool.h>

bool callbacks_connect(int channel_file);

// A CUhostFn whose argument is the client's number for the callback.
void relay_host_function(void *callback);

// Sends kept lines of the driver's log to that thread, unlike those which cvTakeLog fetches.
struct log_line;
void logs_relay(struct log_line **lines);
