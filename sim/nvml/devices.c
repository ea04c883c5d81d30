#include "devices.h"

#include <cuda.h>
#include <stdio.h>

#include "nvml/smi_table.h"
#include "nvml/worker/lists.h"

#define DRIVER_VERSION "580.00.00"
#define PCI_DEVICE_AND_VENDOR 0x233010deU
#define LINK_GENERATION 5

static struct nvmlDevice_st devices[SIM_DEVICE_LIMIT];
static unsigned initialisations;

nvmlReturn_t nvmlInitWithFlags(unsigned int flags)
{
    (void)flags;
    for (int i = 0; i < SIM_DEVICE_LIMIT; i++)
        devices[i].physical = i;
    initialisations++;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit_v2(void)
{
    return nvmlInitWithFlags(0);
}

nvmlReturn_t nvmlShutdown(void)
{
    if (!initialisations)
        return NVML_ERROR_UNINITIALIZED;
    initialisations--;
    return NVML_SUCCESS;
}

nvmlReturn_t check_query(nvmlDevice_t device, const void *output)
{
    if (!initialisations)
        return NVML_ERROR_UNINITIALIZED;
    return device && output ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t answer(nvmlDevice_t device, void *output, const void *value, size_t size)
{
    nvmlReturn_t outcome = check_query(device, output);
    if (!outcome)
        memcpy(output, value, size);
    return outcome;
}

nvmlReturn_t answer_number(nvmlDevice_t device, void *output, unsigned number)
{
    return answer(device, output, &number, sizeof number);
}

static nvmlReturn_t answer_text(nvmlDevice_t device, char *output, size_t length, const char *text)
{
    if (strlen(text) >= length)
        return NVML_ERROR_INSUFFICIENT_SIZE;
    return answer(device, output, text, strlen(text) + 1);
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned int length)
{
    return answer_text(devices, version, length, DRIVER_VERSION);
}

nvmlReturn_t nvmlSystemGetNVMLVersion(char *version, unsigned int length)
{
    return answer_text(devices, version, length, NVML_API_VERSION_STR "." DRIVER_VERSION);
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *cudaDriverVersion)
{
    if (!cudaDriverVersion)
        return NVML_ERROR_INVALID_ARGUMENT;
    *cudaDriverVersion = sim_cuda_version();
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned int *deviceCount)
{
    return answer_number(devices, deviceCount, (unsigned)sim_device_count());
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned int index, nvmlDevice_t *device)
{
    nvmlDevice_t found = index < (unsigned)sim_device_count() ? &devices[index] : NULL;
    return answer(found, device, &found, sizeof(nvmlDevice_t));
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned int *index)
{
    return answer_number(device, index, device ? (unsigned)device->physical : 0);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned int length)
{
    return answer_text(device, name, length, SIM_DEVICE_NAME);
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned int length)
{
    char text[SIM_UUID_TEXT_BYTES];
    sim_device_uuid_text(device ? device->physical : 0, text);
    return answer_text(device, uuid, length, text);
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci)
{
    nvmlPciInfo_t info = {.bus = (unsigned)sim_device_bus(device ? device->physical : 0),
                          .pciDeviceId = PCI_DEVICE_AND_VENDOR};
    snprintf(info.busId, sizeof info.busId, NVML_DEVICE_PCI_BUS_ID_FMT, 0, info.bus, 0);
    snprintf(info.busIdLegacy, sizeof info.busIdLegacy, NVML_DEVICE_PCI_BUS_ID_LEGACY_FMT, 0,
             info.bus & 0xffU, 0);
    return answer(device, pci, &info, sizeof info);
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device)
{
    for (int i = 0; uuid && i < sim_device_count(); i++) {
        char text[SIM_UUID_TEXT_BYTES];
        sim_device_uuid_text(i, text);
        if (strcmp(text, uuid) == 0)
            return nvmlDeviceGetHandleByIndex_v2((unsigned)i, device);
    }
    return uuid ? NVML_ERROR_NOT_FOUND : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *pciBusId, nvmlDevice_t *device)
{
    for (int i = 0; pciBusId && i < sim_device_count(); i++) {
        nvmlPciInfo_t pci;
        if (nvmlDeviceGetPciInfo_v3(&devices[i], &pci) == NVML_SUCCESS &&
            (strcmp(pci.busId, pciBusId) == 0 || strcmp(pci.busIdLegacy, pciBusId) == 0))
            return nvmlDeviceGetHandleByIndex_v2((unsigned)i, device);
    }
    return pciBusId ? NVML_ERROR_NOT_FOUND : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *major, int *minor)
{
    nvmlReturn_t outcome = answer_number(device, major, 9);
    return outcome ? outcome : answer_number(device, minor, 0);
}

// Every device is nearest to the first core, and equally near to all the other devices.
nvmlReturn_t nvmlDeviceGetCpuAffinity(nvmlDevice_t device, unsigned int cpuSetSize,
                                      unsigned long *cpuSet)
{
    nvmlReturn_t outcome = check_query(device, cpuSetSize ? cpuSet : NULL);
    for (unsigned i = 0; !outcome && i < cpuSetSize; i++)
        cpuSet[i] = i == 0;
    return outcome;
}

nvmlReturn_t nvmlDeviceGetTopologyNearestGpus(nvmlDevice_t device, nvmlGpuTopologyLevel_t level,
                                              unsigned int *count, nvmlDevice_t *deviceArray)
{
    (void)level;
    nvmlDevice_t others[SIM_DEVICE_LIMIT];
    unsigned found = 0;
    for (int i = 0; i < sim_device_count(); i++)
        if (&devices[i] != device)
            others[found++] = &devices[i];
    if (check_query(device, count) || !*count)
        return answer_number(device, count, found);
    return give_list(others, found, sizeof(nvmlDevice_t), count, deviceArray);
}

static nvmlReturn_t is_supported(nvmlDevice_t device, unsigned *supported)
{
    return answer_number(device, supported, 1);
}

static nvmlReturn_t host_link_generation(nvmlDevice_t device, unsigned *generation)
{
    return answer_number(device, generation, LINK_GENERATION);
}

nvmlReturn_t nvmlInternalGetExportTable(const void **table, const void *id)
{
    static slot_function slots[SLOT_HOST_LINK_GENERATION + 1] = {
        [SLOT_IS_SUPPORTED] = (slot_function)is_supported,
        [SLOT_HOST_LINK_GENERATION] = (slot_function)host_link_generation,
    };
    if (!table || !id || memcmp(id, SMI_TABLE_ID, TABLE_ID_BYTES) != 0)
        return NVML_ERROR_INVALID_ARGUMENT;
    size_t size = sizeof slots;
    memcpy(slots, &size, sizeof size);
    *table = slots;
    return NVML_SUCCESS;
}

// NCCL does not start without this.
nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t first, nvmlDevice_t second,
                                    nvmlGpuP2PCapsIndex_t capability, nvmlGpuP2PStatus_t *status)
{
    (void)capability;
    unsigned index;
    nvmlReturn_t result = nvmlDeviceGetIndex(first, &index);
    if (!result)
        result = status ? nvmlDeviceGetIndex(second, &index) : NVML_ERROR_INVALID_ARGUMENT;
    if (!result)
        *status = NVML_P2P_STATUS_OK;
    return result;
}
