// Memory use is the simulated driver's. The sensors read the same at all times.
#include <stdlib.h>

#include "devices.h"
#include "ledger.h"
#include "nvml/worker/lists.h"

#define CELSIUS 40
#define MILLIWATTS 70000
#define MILLIWATT_LIMIT 700000
#define CORE_MHZ 1980
#define MEMORY_MHZ 2619
#define IDLE_MEMORY_MHZ 1593

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory)
{
    uint64_t used = device ? ledger_in_use(device->physical) : 0;
    nvmlMemory_t info = {
        .total = sim_device_bytes(), .free = sim_device_bytes() - used, .used = used};
    return answer(device, memory, &info, sizeof info);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory)
{
    nvmlMemory_t info;
    nvmlReturn_t outcome =
        memory ? nvmlDeviceGetMemoryInfo(device, &info) : NVML_ERROR_INVALID_ARGUMENT;
    if (outcome)
        return outcome;
    if (memory->version != nvmlMemory_v2)
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    *memory = (nvmlMemory_v2_t){nvmlMemory_v2, info.total, 0, info.free, info.used};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *utilization)
{
    return answer(device, utilization, &(nvmlUtilization_t){0}, sizeof *utilization);
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensorType,
                                      unsigned int *temp)
{
    return answer_number(device, sensorType == NVML_TEMPERATURE_GPU ? temp : NULL, CELSIUS);
}

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned int *power)
{
    return answer_number(device, power, MILLIWATTS);
}

nvmlReturn_t nvmlDeviceGetEnforcedPowerLimit(nvmlDevice_t device, unsigned int *limit)
{
    return answer_number(device, limit, MILLIWATT_LIMIT);
}

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned int *clock)
{
    return answer_number(device, clock, type == NVML_CLOCK_MEM ? MEMORY_MHZ : CORE_MHZ);
}

nvmlReturn_t nvmlDeviceGetSupportedMemoryClocks(nvmlDevice_t device, unsigned int *count,
                                                unsigned int *clocksMHz)
{
    static const unsigned clocks[] = {MEMORY_MHZ, IDLE_MEMORY_MHZ};
    nvmlReturn_t outcome = check_query(device, count);
    return outcome ? outcome
                   : give_list(clocks, COUNT_OF(clocks), sizeof *clocks, count, clocksMHz);
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int valuesCount,
                                      nvmlFieldValue_t *values)
{
    nvmlReturn_t outcome = check_query(device, valuesCount > 0 ? values : NULL);
    for (int i = 0; !outcome && i < valuesCount; i++) {
        bool known = values[i].fieldId == NVML_FI_DEV_POWER_INSTANT;
        values[i].nvmlReturn = known ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
        values[i].valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
        values[i].value.uiVal = known ? MILLIWATTS : 0;
    }
    return outcome;
}

// The places of a GPU that is divided in two.
nvmlReturn_t nvmlDeviceGetGpuInstancePossiblePlacements_v2(nvmlDevice_t device,
                                                           unsigned int profileId,
                                                           nvmlGpuInstancePlacement_t *placements,
                                                           unsigned int *count)
{
    (void)profileId;
    static const nvmlGpuInstancePlacement_t halves[] = {{0, 4}, {4, 4}};
    nvmlReturn_t outcome = answer_number(device, count, COUNT_OF(halves));
    return outcome || !placements ? outcome : answer(device, placements, halves, sizeof halves);
}

// Each registration causes one event.
struct nvmlEventSet_st {
    nvmlEventData_t pending;
};

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set)
{
    if (!set)
        return NVML_ERROR_INVALID_ARGUMENT;
    *set = calloc(1, sizeof **set);
    return *set ? NVML_SUCCESS : NVML_ERROR_MEMORY;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long eventTypes,
                                      nvmlEventSet_t set)
{
    nvmlReturn_t outcome = check_query(device, set);
    if (!outcome)
        set->pending = (nvmlEventData_t){.device = device, .eventType = eventTypes};
    return outcome;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *data, unsigned int timeoutms)
{
    (void)timeoutms;
    if (!set || !data)
        return NVML_ERROR_INVALID_ARGUMENT;
    if (!set->pending.device)
        return NVML_ERROR_TIMEOUT;
    *data = set->pending;
    set->pending.device = NULL;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set)
{
    if (!set)
        return NVML_ERROR_INVALID_ARGUMENT;
    free(set);
    return NVML_SUCCESS;
}
