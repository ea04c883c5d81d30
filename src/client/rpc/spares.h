// A program that allocates and frees the same size again and again gets the same block back, with
// no call to the worker. In between, the block is a *spare*: freed for the program, and still
// allocated for the driver. Spares are really freed before any call that could tell.
#pragma once
#include "client/state/allocations.h"

// What an allocation asks for. `pool` is null for the current one, and for plain memory.
struct memory_request {
    enum memory_kind kind; // KIND_DEVICE or KIND_POOL
    size_t size;
    CUmemoryPool pool;
    CUstream stream;
};

// Fills in the record that the allocation will have. If that has an address, it was a spare.
void spare_take(struct allocation *record, struct memory_request wanted);

// False if the block has to be freed. Else its record is gone. `kind` is what the call frees.
bool spare_keep(CUdeviceptr start, enum memory_kind kind, CUstream stream);

// Returns whether there were any.
bool spares_release(void);

// Before any context ends. There are spares only while there is just one.
void spares_end_context(void);
