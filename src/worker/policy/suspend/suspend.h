// The policy that moves a client off the GPU and back, on a thread of its own: some of its memory
// when it is swapped out, and its contexts too when it is suspended.
#pragma once
#include "protocol/channel.h"
#include "worker/core/driver.h"

// Starts taking the manager's orders.
void suspension_start(const char *driver_path, call_handler *const *handlers);

// Serves a call through `serve` once the worker is running, which the call may bring about.
CUresult suspension_gate(const struct request_header *header, struct request *request,
                         CUresult (*serve)(const struct request_header *, struct request *));
