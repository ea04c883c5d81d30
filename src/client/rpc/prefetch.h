// Brings, with one fact about a function, those that programs ask for next.
//
// Asking for a kernel's layout or attributes makes the driver load its code. So nothing is asked
// until a call of the program's needs that code, and nothing when kernels are only looked up.
#pragma once
#include "client/rpc/call.h"
#include "client/state/functions.h"

// These two take the state lock.

// For a call whose reply is not remembered yet. True if it may be now.
bool prefetch_around(struct call *call);

// cuModuleGetFunction; false if it has to be asked alone. `owner` is as for function_note().
bool prefetch_module_function(CUfunction *function, CUmodule module, const char *name,
                              const void *owner);

// The next three need the state lock, and let go of it while they ask the worker.
// This one avoids loading the function's code, so the record may lack the layout.
const struct function *function_identify(CUfunction handle);

// On failure these return NULL, with the error in `error` unless that is null.
const struct function *function_find_or_describe(CUfunction handle, CUresult *error);
const struct function *function_prepare_launch(CUfunction handle, CUresult *error);
