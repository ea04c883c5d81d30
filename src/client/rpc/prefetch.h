// Brings, with one fact about a function, those that programs ask for next.
//
// Asking for a kernel's layout or attributes makes the driver load its code. So nothing is asked
// until a call of the program's needs that code, except over a network, of a kernel that is about
// to be launched.
#pragma once
#include "client/rpc/batch.h"
#include "client/state/functions.h"

// These five take the state lock.

// For a call whose reply is not remembered yet. True if it may be now.
bool prefetch_around(struct call *call);

// cuModuleGetFunction; false if it has to be asked alone. `owner` is as for function_note().
bool prefetch_module_function(CUfunction *function, CUmodule module, const char *name,
                              const void *owner);

// cuLibraryGetKernel; null if it has to be asked alone.
CUkernel prefetch_library_kernel(CUlibrary library, const char *name);

// These load a library that probably has one kernel. The first is null unless a launch is expected,
// and otherwise takes the call's arguments. The second is null if the library was not loaded.
struct message *prefetch_begin_before_launch(struct batch *batch, enum call_number call);
CUlibrary prefetch_first_kernel(struct batch *batch, CUkernel *kernel);

// The next three need the state lock, and let go of it while they ask the worker.
// This one avoids loading the function's code, so the record may lack the layout.
const struct function *function_identify(CUfunction handle);

// On failure these return NULL, with the error in `error` unless that is null.
const struct function *function_find_or_describe(CUfunction handle, CUresult *error);
const struct function *function_prepare_launch(CUfunction handle, CUresult *error);
