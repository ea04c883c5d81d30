// The GPUs that the server offers: those that its CUDA workers see, numbered from 0.
#pragma once
#include <stdbool.h>

#include "nvml/private_calls.h"

#define DEVICE_LIMIT 256

// Null if there is none.
nvmlDevice_t offered_device(unsigned index);

bool offered_index(nvmlDevice_t device, unsigned *index);
