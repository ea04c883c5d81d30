#pragma once
#include "client/state/allocations.h"

// The most pageable bytes that one message carries; a larger copy is cut up.
#define CARRIED_BYTES_LIMIT (64 * MIB)

// Whether the address is the program's alone, so that the worker cannot reach it as it is.
bool is_pageable(uint64_t address);

CUresult copy_linear(struct linear_copy copy, CUstream stream);

// The worker's driver takes managed memory for pinned, and would copy it to or from other host
// memory at once. Natively such a copy is queued, so it goes by way of device memory.
bool copy_needs_bounce(uint64_t to, uint64_t from, size_t size, CUstream stream);

// The buffer is zero if none can be had.
CUdeviceptr bounce_begin(size_t size, CUstream stream);
CUresult bounce_end(CUdeviceptr buffer, CUstream stream, CUresult result);

// A copy between contexts that names no stream is ordered with the work of both.
CUresult note_peer_copy(CUresult result);
