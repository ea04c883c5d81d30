// The MIG queries that return handles inside structs and arrays.
#include "nvml/worker/handles.h"
#include "nvml/worker_calls.h"

nvmlReturn_t worker_nvmlDeviceGetGpuInstances(nvmlDevice_t device, unsigned int profileId,
                                              nvmlGpuInstance_t *gpuInstances, unsigned int *count)
{
    nvmlReturn_t outcome = driver_nvmlDeviceGetGpuInstances(device, profileId, gpuInstances, count);
    for (unsigned i = 0; !outcome && gpuInstances && i < min_u64(*count, WHOLE_LIST_LIMIT); i++)
        gpuInstances[i] = id_of(gpuInstances[i], HANDLE_GPU_INSTANCE);
    return outcome;
}

nvmlReturn_t worker_nvmlGpuInstanceGetComputeInstances(nvmlGpuInstance_t gpuInstance,
                                                       unsigned int profileId,
                                                       nvmlComputeInstance_t *computeInstances,
                                                       unsigned int *count)
{
    nvmlReturn_t outcome =
        driver_nvmlGpuInstanceGetComputeInstances(gpuInstance, profileId, computeInstances, count);
    for (unsigned i = 0; !outcome && computeInstances && i < min_u64(*count, WHOLE_LIST_LIMIT); i++)
        computeInstances[i] = id_of(computeInstances[i], HANDLE_COMPUTE_INSTANCE);
    return outcome;
}

nvmlReturn_t worker_nvmlGpuInstanceGetInfo(nvmlGpuInstance_t gpuInstance,
                                           nvmlGpuInstanceInfo_t *info)
{
    nvmlReturn_t outcome = driver_nvmlGpuInstanceGetInfo(gpuInstance, info);
    if (!outcome)
        info->device = id_of(info->device, HANDLE_DEVICE);
    return outcome;
}

nvmlReturn_t worker_nvmlComputeInstanceGetInfo_v2(nvmlComputeInstance_t computeInstance,
                                                  nvmlComputeInstanceInfo_t *info)
{
    nvmlReturn_t outcome = driver_nvmlComputeInstanceGetInfo_v2(computeInstance, info);
    if (!outcome) {
        info->device = id_of(info->device, HANDLE_DEVICE);
        info->gpuInstance = id_of(info->gpuInstance, HANDLE_GPU_INSTANCE);
    }
    return outcome;
}
