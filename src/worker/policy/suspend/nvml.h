// The worker's own NVML. One thread at a time may use it.
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "protocol/account_suspension.h"

struct gpu_reading {
    uint64_t free;
    uint64_t used;
    uint64_t own; // zero where NVML does not list this process by its id, as in some containers
};

// Loads the one beside the driver, if it has not yet.
bool nvml_load(const char *driver_file);

// Starts NVML if need be. Returns its error code.
int nvml_read(const char uuid[SUSPENSION_UUID_BYTES], struct gpu_reading *reading);

// Closes its devices, which a checkpoint or a restore must not meet.
void nvml_stop(void);
