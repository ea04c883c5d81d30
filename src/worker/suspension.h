// Moves the worker's GPU state to the host and back, on a thread of its own. A failed checkpoint or
// restore can be final, so neither is tried unless all that can be known speaks for it.
#pragma once
#include "wire/channel.h"
#include "worker/driver.h"

// Puts the tracking of what would hinder a suspension over the driver's tables.
void suspension_track(void);

// Starts taking the manager's orders.
void suspension_start(const char *driver_path);

// Serves a call through `serve` once the worker is running, which the call may bring about.
CUresult suspension_gate(const struct request_header *header, struct request *request,
                         CUresult (*serve)(const struct request_header *, struct request *));
