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

// A tie lasts until it is cut, or its context ends. A handle may have several.
void tie_in(CUcontext context, enum obstacle kind, uint64_t handle);
void tie_here(enum obstacle kind, uint64_t handle); // in the current context
bool tie_cut(enum obstacle kind, uint64_t handle);  // one; false if there was none
bool tie_exists(enum obstacle kind, uint64_t handle);

// For an obstacle whose end cannot be known, if `result` is success. Returns `result`.
CUresult tie_for_good(CUresult result, enum obstacle kind);

void obstacles_track(struct driver *table, const struct driver beneath[2]);
