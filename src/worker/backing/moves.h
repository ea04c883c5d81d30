// Moves pieces between a GPU and the host. One thread at a time may use these, and it must know
// that the client has no work on the GPU and can start none.
#pragma once
#include "worker/backing/gpus.h"

// Frees at least so much of the GPU, or all that can move. An error may come after some has.
CUresult moves_out(CUdevice device, uint64_t bytes, bool is_for_checkpoint);

// Brings back what fits, up to a part that takes tens of milliseconds. Returns how much.
uint64_t moves_in(CUdevice device);

// These may run beside the client's work.

// False if the worker has no context on the GPU to ask with.
bool moves_read_free(CUdevice device, uint64_t *available);

// Frees host memory past `allowed`, as far as that loses only spare copies.
void moves_trim(uint64_t allowed, bool may_call_driver);

void moves_forget_context(CUcontext context);
