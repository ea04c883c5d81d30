#pragma once
#include "call.h"

// Blocks the named call while the process is locked or checkpointed. Needs the lock.
void checkpoint_admit(const char *name);
