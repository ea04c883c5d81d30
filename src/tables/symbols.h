// The driver's exported symbols, and how cuGetProcAddress chooses among them.
#pragma once
#include <stdbool.h>

#include "protocol/cuda_api.h"
#include "symbol_counts.h"

struct symbol_lookup {
    const char *base_name;
    bool per_thread;
    int since; // a CUDA version
    int symbol;
};

struct error_name {
    CUresult code;
    const char *name;
};

extern const char *const symbol_names[SYMBOL_COUNT];
extern const struct symbol_lookup symbol_lookups[LOOKUP_COUNT]; // sorted by each field in turn
extern const struct error_name error_names[ERROR_NAME_COUNT];

// cuGetProcAddress, given the address of each entry of `symbol_names`.
CUresult symbol_resolve(const char *name, void **function, int version, cuuint64_t flags,
                        CUdriverProcAddressQueryResult *status, void *(*address_of)(int symbol));

// NULL for a code that the header does not have.
const char *error_name_of(CUresult code);
