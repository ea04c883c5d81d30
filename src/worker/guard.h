// A confined worker's checks on what its client hands to the driver. api/cuda/checks.rules lists
// them. Until guard_start has turned them on, everything passes.
#pragma once
#include "wire/arguments.h"
#include "worker/driver.h"

extern bool guard_is_on;

// Adds the outermost layer to the driver's tables, if the worker is confined.
void guard_start(void);

// For the one handle that comes through a private table.
void guard_note_primary_context(CUcontext context);

// Retires what a primary context held at that moment, which was before the call that ended it.
uint64_t guard_moment(void);
void guard_empty_context(CUcontext context, uint64_t moment);

// Lets this thread's copies use two buffers of its request, until it calls guard_end_loan. It
// fails if the copy would be captured, since the graph would outlive them.
CUresult guard_lend(const void *upload, void *download, size_t size, bool async, CUstream stream);
void guard_end_loan(void);

// Whether the driver would read only these bytes for the function's parameters.
bool guard_arguments_fit(CUfunction function, const struct arguments *arguments);

// Makes the sizes and counts agree with the worker's buffers. False if a value may be an address.
bool guard_jit_options(unsigned count, const CUjit_option *options, void **values);
