#pragma once
#include "client/state.h"

// After the context has ended, which unregistered its memory.
void registrations_release_all(struct context *context);
