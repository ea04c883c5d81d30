// What the client knows of each function and kernel: its parameters, and what was set on it.
// Everything here needs the state lock.
#pragma once
#include "client/state/state.h"
#include "protocol/private_calls.h"

#define USUAL_PARAMETER_LIMIT 64

// `route` tells through which handle and call the value was set.
struct assignment {
    int attribute;
    CUdevice device;
    uint64_t route;
    int value;
};

// All handles with one name. A kernel and its functions share attributes in ways that only the
// driver knows, so whatever is set on one counts as a change to them all.
struct family {
    uint64_t name_hash;
    size_t members;
    uint64_t salt; // replaced when the settings below no longer tell the whole state
    uint64_t hash;
    uint64_t cluster_changes;
    bool has_function_settings; // which override a kernel's
    unsigned changes_under_way;
    unsigned setting_count;
    struct assignment *settings;
};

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

// The latest assignment of the same attribute for the same device, or NULL.
struct assignment *family_setting(const struct family *family, const struct assignment *wanted);
void family_apply(struct family *family, const struct assignment *wanted);

// Counts the calls of the next two, after which a pointer to a family may dangle.
extern uint64_t function_drops;

void functions_drop_all(void);

// For the unloading of a module or a library.
void functions_drop_of(const void *owner);

// A kernel's handle looks like a function's, but some calls take only one of the two.
void kernels_note(const CUkernel *handles, size_t count, CUlibrary library);
CUlibrary kernel_library(CUfunction handle); // null unless it is a kernel

// The kernel may be null. The last takes its kernels too, and returns whether it was noted.
void library_note(CUlibrary library, CUkernel first_kernel);
CUkernel library_first_kernel(CUlibrary library, const char *name); // null unless it has that name
bool library_drop(CUlibrary library);

// Only a module that the program loaded can be an owner: a library's module ends with the library.
void module_note(CUmodule module);
bool module_is_noted(CUmodule module);
