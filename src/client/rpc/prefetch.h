// Brings, with one fact about a function, those that programs ask for next.
//
// Asking for a kernel's layout or attributes makes the driver load its code. So nothing is asked
// until a call of the program's needs that code, and nothing when kernels are only looked up.
#pragma once
#include "client/rpc/batch.h"
#include "client/state/functions.h"

// These four take the state lock.

// For a call whose reply is not remembered yet. True if it may be now.
bool prefetch_around(struct call *call);

// cuModuleGetFunction; false if it has to be asked alone. `owner` is as for function_note().
bool prefetch_module_function(CUfunction *function, CUmodule module, const char *name,
                              const void *owner);

// cuBLAS reads each attribute of a kernel before it sets it, and then launches. So this sets one
// that has been read, and asks about the kernel anew. False if it has not been set. Otherwise the
// second must follow, once the setting is on record.
bool prefetch_with_setting(struct batch *batch, CUfunction kernel, CUdevice device, int attribute,
                           int value);
void prefetch_keep_after_setting(struct batch *batch, CUfunction kernel);

// The next three need the state lock, and let go of it while they ask the worker.
// This one avoids loading the function's code, so the record may lack the layout.
const struct function *function_identify(CUfunction handle);

// On failure these return NULL, with the error in `error` unless that is null.
const struct function *function_find_or_describe(CUfunction handle, CUresult *error);
const struct function *function_prepare_launch(CUfunction handle, CUresult *error);
