// What the client knows of each function and kernel: its parameters, and what was set on it.
// All but function_attribute() need the state lock.
#pragma once
#include "client/call.h"

struct function {
    struct family *family;
    size_t parameter_count;
    struct parameter_place places[];
};

// Takes a CUfunction or a CUkernel. If it has to ask the worker, it lets go of the lock meanwhile.
// On failure it returns NULL, with the error in `error` unless that is null.
const struct function *function_find_or_describe(CUfunction handle, CUresult *error);

// Equal values mean equal attributes.
uint64_t function_settings(const struct function *function);

// False while an attribute is being set.
bool function_is_settled(const struct function *function);

void functions_drop_all(void);

// A kernel's handle looks like a function's, but some calls take only one of the two.
void kernels_note(const CUkernel *handles, size_t count, CUlibrary library);
void kernels_drop_all(CUlibrary library);

// Asks in the way that suits the handle, for the current context.
CUresult function_attribute(CUfunction handle, CUfunction_attribute attribute, int *value);
