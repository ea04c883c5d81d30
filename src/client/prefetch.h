// Brings, with one fact about a function, those that programs ask for next.
//
// Asking for a kernel's layout or attributes makes the driver load its code. So nothing is asked
// until a call of the program's needs that code, and nothing when kernels are only looked up.
// None of these may be called with the state lock held.
#pragma once
#include "client/call.h"

// For a call whose reply is not remembered yet. True if it may be now.
bool prefetch_around(struct call *call);

// The name alone.
void prefetch_name(CUfunction handle, bool is_kernel);

// What a first launch needs, in the current context.
void prefetch_for_launch(CUfunction handle, bool is_kernel);

// cuModuleGetFunction; false if it has to be asked alone. `owner` is as for function_note().
bool prefetch_module_function(CUfunction *function, CUmodule module, const char *name,
                              const void *owner);
