// The server's own NVML, and the CUDA driver that says which devices the server offers.
#pragma once
#include <stdbool.h>
#include <stddef.h>

#define UUID_TEXT_BYTES sizeof "GPU-01234567-0123-0123-0123-0123456789ab"

// Loads NVML. On failure, dlerror() has the cause.
bool driver_open(const char *nvml, const char *cuda);

void *driver_symbol(const char *name);

// The GPUs that CUDA shows in this environment, in its order, as NVML writes their UUIDs.
unsigned driver_cuda_devices(char (*uuids)[UUID_TEXT_BYTES], unsigned capacity);
