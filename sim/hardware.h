// The simulated devices, by their physical numbers, before CUDA_VISIBLE_DEVICES picks among them.
#pragma once
#include "base/numbers.h"

#define SIM_DEVICE_LIMIT 8
#define SIM_DEVICE_NAME "culvert simulated GPU"
#define SIM_UUID_BYTES 16
#define SIM_UUID_TEXT_BYTES 41

// CULVERT_SIM_DEVICES; 1 by default.
int sim_device_count(void);

// CULVERT_SIM_MEBIBYTES, which can only lower the 16 GiB of each device.
uint64_t sim_device_bytes(void);

void sim_device_uuid(int physical, uint8_t uuid[SIM_UUID_BYTES]);

// "GPU-" and the usual five groups of digits.
void sim_device_uuid_text(int physical, char text[SIM_UUID_TEXT_BYTES]);

// The PCI domain and device are 0.
static inline int sim_device_bus(int physical)
{
    return physical + 1;
}

// The release of CUDA that the driver claims to be for.
int sim_cuda_version(void);
