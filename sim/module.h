// Loaded code. A library and its kernels belong to no context; each context that uses them gets a
// module and functions. A module that is loaded directly has a library of its own, unseen.
#pragma once
#include "context.h"
#include "hardware.h"
#include "twins.h"

#define VARIABLE_LIMIT 8

struct attribute_settings {
    int values[CU_FUNC_ATTRIBUTE_MAX];
    uint32_t set; // a bit for each value
};

struct CUlib_st {
    struct object object;
    char *image;
    size_t image_size;
    bool hidden;
    CUmodule modules;
    void *managed[VARIABLE_LIMIT];
};

struct CUkern_st {
    struct object object;
    CUlibrary library;
    char *name;
    const struct twin *twin;
    struct attribute_settings on_device[SIM_DEVICE_LIMIT];
};

struct CUmod_st {
    struct object object;
    CUcontext context;
    CUlibrary library;
    CUmodule next_of_library;
    void *variables[VARIABLE_LIMIT];
};

struct CUfunc_st {
    struct object object;
    CUmodule module;
    CUkernel kernel;
    struct attribute_settings settings; // these win over the kernel's
};

extern struct object_kind kernel_kind;
extern struct object_kind function_kind;

// Checks a function's handle, or turns a kernel's into its function in the context.
CUresult function_resolve(CUfunction *function, CUcontext context);

int function_attribute(CUfunction function, CUfunction_attribute which);

// How many blocks fit on one multiprocessor.
int function_occupancy(CUfunction function, int block_threads, size_t shared_bytes);

CUresult module_variables(CUmodule module, struct variables *variables);
