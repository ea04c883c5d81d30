// Gets a call the GPU memory that it needs, and keeps it from taking what another client needs.
// None of these needs the lock of the blocks.
#pragma once
#include "worker/backing/gpus.h"

// Takes the lock for `make`, which it runs again whenever it has got more room.
CUresult with_room(CUdevice device, uint64_t size, CUresult (*make)(void *job), void *job);

// For a call of unknown cost that ran out of memory: whether to try it again.
bool find_room(CUdevice device, unsigned attempt);

// Before a context is made. A process whose context once did not fit may never get one: the
// driver can answer every later try with CUDA_ERROR_LAUNCH_FAILED.
void find_room_for_context(CUdevice device);

// Without swap: waits while so many bytes might spoil the restore of another client's contexts.
void await_restores(uint64_t bytes);
