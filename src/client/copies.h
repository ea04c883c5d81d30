#pragma once
#include "client/allocations.h"
#include "wire/private_calls.h"

// The most pageable bytes that one message carries; a larger copy is cut up.
#define CARRIED_BYTES_LIMIT (64 * MIB)

// Whether the address is the program's alone, so that the worker cannot reach it as it is.
bool is_pageable(uint64_t address);

// Whether the GPU reaches it only through a shadow: it is pageable or registered, or any
// host memory if the worker is remote.
bool is_programs_own(uint64_t address);

// Whether the driver would accept the copy and return at once.
bool can_defer_copy(const struct linear_copy *copy, const void *upload, const void *download);

CUresult copy_box(struct box_copy copy, CUstream stream);

// Makes the registered sides of a box, and perhaps the pageable ones, usable by the worker, and
// gives them the worker's addresses.
CUresult lend_box(CUDA_MEMCPY3D_PEER *box, bool pageable_too);
