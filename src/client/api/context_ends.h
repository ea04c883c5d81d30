// What goes with a context. These go around the call that ends one.
#pragma once
#include "client/state/contexts.h"

// Drops what the client knows of its objects, and runs the runtime's destructors.
void context_before_end(struct context *context);

// Frees the host memory that it had.
void context_after_end(struct context *context);
