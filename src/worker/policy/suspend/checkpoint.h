// Moves the contexts to the host and back. A failed checkpoint or restore can be final, so neither
// is tried unless all that can be known speaks for it.
#pragma once
#include "worker/policy/suspend/blockers.h"

// Why none may be tried, whatever the client holds.
enum blocker checkpoint_prepare(const char *driver_path);

// Needs the gate to admit none, and the work drained.
enum blocker checkpoint_take(void);

// False if it must be tried again later.
bool checkpoint_restore(void);
