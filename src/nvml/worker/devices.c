// The GPUs that the server offers: those that its CUDA workers see, numbered from 0.
#include <stdlib.h>

#include "nvml/worker/driver.h"
#include "nvml/worker/handles.h"
#include "nvml/worker/lists.h"
#include "nvml/worker_calls.h"

static nvmlReturn_t offer_all(void)
{
    unsigned count;
    nvmlReturn_t outcome = driver_nvmlDeviceGetCount_v2(&count);
    for (; !outcome && offer_count < min_u64(count, DEVICE_LIMIT); offer_count++)
        offers[offer_count].outcome =
            driver_nvmlDeviceGetHandleByIndex_v2(offer_count, &offers[offer_count].device);
    return outcome;
}

static void offer_those_of_cuda(void)
{
    char uuids[DEVICE_LIMIT][UUID_TEXT_BYTES];
    unsigned count = driver_cuda_devices(uuids, DEVICE_LIMIT);
    for (unsigned i = 0; i < count; i++) {
        struct offer offer = {0};
        unsigned earlier;
        offer.outcome = driver_nvmlDeviceGetHandleByUUID(uuids[i], &offer.device);
        if (!offered_index(offer.device, &earlier)) // MIG instances may share a GPU
            offers[offer_count++] = offer;
    }
}

nvmlReturn_t worker_nvmlInitWithFlags(unsigned int flags)
{
    offer_count = 0;
    nvmlReturn_t outcome = flags ? driver_nvmlInitWithFlags(flags) : driver_nvmlInit_v2();
    if (outcome)
        return outcome;
    if (!getenv("CUDA_VISIBLE_DEVICES"))
        return offer_all();
    offer_those_of_cuda();
    return NVML_SUCCESS;
}

nvmlReturn_t worker_nvmlDeviceGetCount_v2(unsigned int *deviceCount)
{
    if (!deviceCount)
        return NVML_ERROR_INVALID_ARGUMENT;
    *deviceCount = offer_count;
    return NVML_SUCCESS;
}

nvmlReturn_t worker_nvmlDeviceGetHandleByIndex_v2(unsigned int index, nvmlDevice_t *device)
{
    if (index >= offer_count || !device)
        return NVML_ERROR_INVALID_ARGUMENT;
    *device = offers[index].device;
    return offers[index].outcome;
}

nvmlReturn_t worker_nvmlDeviceGetIndex(nvmlDevice_t device, unsigned int *index)
{
    if (index && offered_index(device, index))
        return NVML_SUCCESS;
    return driver_nvmlDeviceGetIndex(device, index); // a MIG device's index is within its GPU
}

static nvmlReturn_t only_if_offered(nvmlReturn_t outcome, const nvmlDevice_t *found)
{
    unsigned index;
    nvmlDevice_t holder;
    if (outcome || offered_index(*found, &index))
        return outcome;
    bool is_part = driver_nvmlDeviceGetDeviceHandleFromMigDeviceHandle(*found, &holder) == 0;
    return is_part && offered_index(holder, &index) ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t worker_nvmlDeviceGetHandleBySerial(const char *serial, nvmlDevice_t *device)
{
    return only_if_offered(driver_nvmlDeviceGetHandleBySerial(serial, device), device);
}

nvmlReturn_t worker_nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device)
{
    return only_if_offered(driver_nvmlDeviceGetHandleByUUID(uuid, device), device);
}

nvmlReturn_t worker_nvmlDeviceGetHandleByUUIDV(const nvmlUUID_t *uuid, nvmlDevice_t *device)
{
    return only_if_offered(driver_nvmlDeviceGetHandleByUUIDV(uuid, device), device);
}

nvmlReturn_t worker_nvmlDeviceGetHandleByPciBusId_v2(const char *pciBusId, nvmlDevice_t *device)
{
    return only_if_offered(driver_nvmlDeviceGetHandleByPciBusId_v2(pciBusId, device), device);
}

// A count of 0 asks how many there are, and succeeds.
static nvmlReturn_t give_offered(nvmlDevice_t *all, unsigned found, unsigned *count,
                                 nvmlDevice_t *devices)
{
    unsigned kept = 0;
    unsigned index;
    for (unsigned i = 0; i < min_u64(found, DEVICE_LIMIT); i++)
        if (offered_index(all[i], &index))
            all[kept++] = id_of(all[i], HANDLE_DEVICE);
    if (!count || *count)
        return give_list(all, kept, sizeof(nvmlDevice_t), count, devices);
    *count = kept;
    return NVML_SUCCESS;
}

// NVML wants to be asked for the exact number first.
nvmlReturn_t worker_nvmlSystemGetTopologyGpuSet(unsigned int cpuNumber, unsigned int *count,
                                                nvmlDevice_t *deviceArray)
{
    nvmlDevice_t all[DEVICE_LIMIT] = {0};
    unsigned found = 0;
    nvmlReturn_t outcome = driver_nvmlSystemGetTopologyGpuSet(cpuNumber, &found, NULL);
    if (!outcome && found && found <= DEVICE_LIMIT)
        outcome = driver_nvmlSystemGetTopologyGpuSet(cpuNumber, &found, all);
    return outcome ? outcome : give_offered(all, found, count, deviceArray);
}

nvmlReturn_t worker_nvmlDeviceGetTopologyNearestGpus(nvmlDevice_t device,
                                                     nvmlGpuTopologyLevel_t level,
                                                     unsigned int *count, nvmlDevice_t *deviceArray)
{
    nvmlDevice_t all[DEVICE_LIMIT] = {0};
    unsigned found = 0;
    nvmlReturn_t outcome = driver_nvmlDeviceGetTopologyNearestGpus(device, level, &found, NULL);
    if (!outcome && found && found <= DEVICE_LIMIT)
        outcome = driver_nvmlDeviceGetTopologyNearestGpus(device, level, &found, all);
    return outcome ? outcome : give_offered(all, found, count, deviceArray);
}
