// A small NVML for the simulated devices: at least one call for each way that arguments cross.
// Like NVIDIA's, it ignores CUDA_VISIBLE_DEVICES.
#pragma once
#include <stdbool.h>
#include <stddef.h>

#include "hardware.h"
#include "nvml/private_calls.h"

struct nvmlDevice_st {
    int physical;
};

// The checks that every query starts with.
nvmlReturn_t check_query(nvmlDevice_t device, const void *output);

// Checks, then copies the value to the output.
nvmlReturn_t answer(nvmlDevice_t device, void *output, const void *value, size_t size);
nvmlReturn_t answer_number(nvmlDevice_t device, void *output, unsigned number);
