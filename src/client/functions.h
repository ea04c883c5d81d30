// What the client knows of each function and kernel: its parameters, and what was set on it.
// All but function_attribute() need the state lock.
#pragma once
#include "client/call.h"

#define USUAL_PARAMETER_LIMIT 64

struct function {
    struct family *family;
    const void *owner; // its module or library, or null if that is unknown
    uint64_t serial;   // never reused, unlike its handle
    bool has_layout;
    size_t parameter_count;
    struct parameter_place places[];
};

// These take a CUfunction or a CUkernel. The record may lack the layout.
const struct function *function_find(CUfunction handle);

// If they have to ask the worker, the next three let go of the lock meanwhile.
// This one avoids loading the function's code, so the record may lack the layout.
const struct function *function_identify(CUfunction handle);

// On failure these return NULL, with the error in `error` unless that is null.
const struct function *function_find_or_describe(CUfunction handle, CUresult *error);
const struct function *function_prepare_launch(CUfunction handle, CUresult *error);

// `places` is null if the layout is unknown. The record goes when `owner` is unloaded, or with a
// null one when anything is.
void function_note(CUfunction handle, const void *owner, const struct function_facts *facts,
                   const struct parameter_place *places);
void function_note_name(CUfunction handle, const void *owner, const char *name);

// Equal values mean the same function with equal attributes.
uint64_t function_settings(const struct function *function);

// The same for the attributes about clusters alone.
uint64_t function_cluster_settings(const struct function *function);

// False while an attribute is being set.
bool function_is_settled(const struct function *function);

void functions_drop_all(void);

// For the unloading of a module or a library.
void functions_drop_of(const void *owner);

// A kernel's handle looks like a function's, but some calls take only one of the two.
void kernels_note(const CUkernel *handles, size_t count, CUlibrary library);
CUlibrary kernel_library(CUfunction handle); // null unless it is a kernel
void kernels_drop_all(CUlibrary library);

// Only a module that the program loaded can be an owner: a library's module ends with the library.
void module_note(CUmodule module);
bool module_is_noted(CUmodule module);

// Asks in the way that suits the handle, for the current context.
CUresult function_attribute(CUfunction handle, CUfunction_attribute attribute, int *value);
