// A confined worker's checks on what its client hands to the driver. api/cuda/objects.rules lists
// them. Until guard_start has turned them on, everything passes.
#pragma once
#include "protocol/arguments.h"
#include "worker/core/driver.h"

extern bool guard_is_on;

// Turns the checks on, if the worker is confined.
void guard_start(void);

// Whether the driver would read only these bytes for the function's parameters.
bool guard_arguments_fit(CUfunction function, const struct arguments *arguments);

// Makes the sizes and counts agree with the worker's buffers. False if a value may be an address.
bool guard_jit_options(unsigned count, const CUjit_option *options, void **values);
