// The few NVML queries that the server makes for itself.
#pragma once
#include <nvml.h>
#include <stdbool.h>

struct nvml_reader {
    __typeof__(nvmlInit_v2) *init;
    __typeof__(nvmlDeviceGetCount_v2) *count;
    __typeof__(nvmlDeviceGetHandleByIndex_v2) *device;
    __typeof__(nvmlDeviceGetUUID) *uuid;
    __typeof__(nvmlDeviceGetName) *name;
    __typeof__(nvmlDeviceGetMemoryInfo) *memory;
    __typeof__(nvmlDeviceGetUtilizationRates) *utilisation;
    __typeof__(nvmlDeviceGetComputeRunningProcesses_v3) *processes;
    nvmlProcessInfo_t *listed; // by nvml_reader_list
    unsigned capacity;
};

// Only loads the library. The reader must be zeroed.
bool nvml_reader_load(struct nvml_reader *reader, const char *path);

// Lists the processes whose memory on the device NVML knows.
nvmlReturn_t nvml_reader_list(struct nvml_reader *reader, nvmlDevice_t device, unsigned *count);
