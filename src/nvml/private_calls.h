// NVML's declarations, and culvert's own calls between the library and its worker. The generator
// reads this file.
#pragma once
#define NVML_NO_UNVERSIONED_FUNC_DEFS // each version keeps its own name

#pragma GCC visibility push(default)
#include <nvml.h>
#pragma GCC visibility pop

// The lists that NVML reaches through a pointer inside a struct.
nvmlReturn_t cvProcessDetails(nvmlDevice_t device, unsigned int mode, unsigned int *count,
                              nvmlProcessDetail_v1_t *details);
nvmlReturn_t cvProcessSamples(nvmlDevice_t device, unsigned long long since, unsigned int *count,
                              nvmlProcessUtilizationInfo_v1_t *samples);

// The slots of nvidia-smi's table that read one fact of a device. See nvml/smi_table.h.
nvmlReturn_t cvSlotNumber(unsigned int slot, nvmlDevice_t device, unsigned int *number);
nvmlReturn_t cvSlotText(unsigned int slot, nvmlDevice_t device, char *text, unsigned int length);
