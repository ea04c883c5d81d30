// Moves the worker's GPU state to the host and back, on a thread of its own. A failed checkpoint or
// restore can be final, so neither is tried unless all that can be known speaks for it.
#pragma once
#include "protocol/channel.h"
#include "worker/core/driver.h"

// Starts taking the manager's orders.
void suspension_start(const char *driver_path, call_handler *const *handlers);

// Serves a call through `serve` once the worker is running, which the call may bring about.
CUresult suspension_gate(const struct request_header *header, struct request *request,
                         CUresult (*serve)(const struct request_header *, struct request *));
