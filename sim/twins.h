// Host twins of the kernels and variables that the tests, the examples and the command use. The
// simulator runs no device code: it finds the twin by the kernel's name.
#pragma once
#include <setjmp.h>

#include "call.h"

#define PARAMETER_LIMIT 8
#define WEIGHT_COUNT 8

struct shape {
    unsigned grid[3];
    unsigned block[3];
    unsigned shared_bytes;
};

// Where the variables are, for the module that a kernel is launched from.
struct variables {
    uint32_t *device_total;
    uint32_t *weights;
    uint32_t *managed_total;
    uint32_t *total;
};

struct kernel_run {
    CUcontext context;
    struct shape shape;
    struct variables variables;
    const void *arguments;
    jmp_buf on_fault;
};

struct parameter {
    size_t offset;
    size_t size; // zero past the last
};

struct twin {
    const char *name;
    void (*run)(struct kernel_run *run); // does the work of the whole grid
    struct parameter parameters[PARAMETER_LIMIT];
    int thread_limit; // from __launch_bounds__; zero if none
    bool uses_variables;
};

struct twin_variable {
    const char *name;
    size_t size;
    uint32_t initial[WEIGHT_COUNT];
    bool managed;
};

// Both end with a null name.
extern const struct twin twins[];
extern const struct twin_variable twin_variables[];

const struct twin *twin_named(const char *name);
size_t twin_argument_bytes(const struct twin *twin);
