// What ties a worker to its GPUs: its contexts, and the things that a checkpoint cannot take along.
#pragma once
#include "wire/account_suspension.h"
#include "worker/driver.h"

// The table beneath the tracking.
const struct driver *ties_driver(void);

// The first that stands, without asking the driver.
enum obstacle ties_obstacle(void);

// The contexts that are alive, for free(), or NULL. It needs a clear gate.
CUcontext *ties_contexts(size_t *count);

// How often the client has retained the context; zero if that is not known.
unsigned ties_primary_references(CUdevice device);
