// JIT options that outlive their call, for a driver that writes to them later.
#pragma once
#include "protocol/cuda_api.h"

struct jit {
    unsigned count;
    CUjit_option *options;
    void **values;
};

// A copy with its own log buffers, in one block for free(). NULL if memory ran out.
struct jit *jit_clone(unsigned count, const CUjit_option *options, void *const *values);

// Copies logs and outputs into the values of a request that has the same options.
void jit_report(const struct jit *jit, unsigned count, const CUjit_option *options, void **values);
