#pragma once
#include "wire/control.h"

// Has the kernel mark the page when this process ends. Call it once, on the main thread: it
// replaces libc's robust list there, so that thread must take no robust mutex.
void heartbeat_start(struct status *status);
