// nvml.h declares these with today's structs, but programs that call them were built with shorter
// ones. Each gets the start of the current version's result.
#include <stddef.h>
#include <string.h>

#include "nvml/client_calls.h"

static nvmlReturn_t give_start(nvmlReturn_t outcome, void *output, const void *whole, size_t size)
{
    if (outcome)
        return outcome;
    if (!output)
        return NVML_ERROR_INVALID_ARGUMENT;
    memcpy(output, whole, size);
    return NVML_SUCCESS;
}

nvmlReturn_t client_nvmlDeviceGetPciInfo_v2(nvmlDevice_t device, nvmlPciInfo_t *pci)
{
    nvmlPciInfo_t whole;
    return give_start(nvmlDeviceGetPciInfo_v3(device, &whole), pci, &whole,
                      offsetof(nvmlPciInfo_t, busId));
}

nvmlReturn_t client_nvmlDeviceGetNvLinkRemotePciInfo(nvmlDevice_t device, unsigned int link,
                                                     nvmlPciInfo_t *pci)
{
    nvmlPciInfo_t whole;
    return give_start(nvmlDeviceGetNvLinkRemotePciInfo_v2(device, link, &whole), pci, &whole,
                      offsetof(nvmlPciInfo_t, busId));
}

nvmlReturn_t client_nvmlDeviceGetAttributes(nvmlDevice_t device, nvmlDeviceAttributes_t *attributes)
{
    nvmlDeviceAttributes_t whole;
    return give_start(nvmlDeviceGetAttributes_v2(device, &whole), attributes, &whole,
                      offsetof(nvmlDeviceAttributes_t, gpuInstanceSliceCount));
}

nvmlReturn_t client_nvmlComputeInstanceGetInfo(nvmlComputeInstance_t computeInstance,
                                               nvmlComputeInstanceInfo_t *info)
{
    nvmlComputeInstanceInfo_t whole;
    return give_start(nvmlComputeInstanceGetInfo_v2(computeInstance, &whole), info, &whole,
                      offsetof(nvmlComputeInstanceInfo_t, placement));
}

nvmlReturn_t client_nvmlEventSetWait(nvmlEventSet_t set, nvmlEventData_t *data,
                                     unsigned int timeoutms)
{
    nvmlEventData_t whole;
    return give_start(nvmlEventSetWait_v2(set, data ? &whole : NULL, timeoutms), data, &whole,
                      offsetof(nvmlEventData_t, gpuInstanceId));
}
