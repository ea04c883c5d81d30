#include "nvml/smi_table.h"

#include <pthread.h>
#include <stdio.h>

#include "base/log.h"
#include "base/numbers.h"
#include "nvml/client/processes.h"
#include "nvml/client_calls.h"

struct smi_process {
    nvmlProcessDetail_v1_t detail;
    char name[4096];
};

static nvmlReturn_t refuse_slot(unsigned slot, void *first, void *second, void *third)
{
    log_debug("slot %u of NVML's table for nvidia-smi is unknown; it was called with (%p, %p, %p)",
              slot, first, second, third);
    return NVML_ERROR_NOT_SUPPORTED;
}

#include "nvml/unknown_slots.h"

static slot_function smi_table[COUNT_OF(unknown_slots)];

// nvidia-smi offers each line that it prints for NVML's debug log, which this library does not
// keep.
static nvmlReturn_t drop_log_line(void)
{
    return NVML_SUCCESS;
}

static nvmlReturn_t bus_id_by_index(unsigned index, char *text, unsigned length)
{
    nvmlDevice_t device;
    nvmlPciInfo_t pci;
    nvmlReturn_t outcome = nvmlDeviceGetHandleByIndex_v2(index, &device);
    if (!outcome)
        outcome = nvmlDeviceGetPciInfo_v3(device, &pci);
    if (outcome || !text)
        return outcome ? outcome : NVML_ERROR_INVALID_ARGUMENT;
    int needed = snprintf(text, length, "%.*s", (int)sizeof pci.busId, pci.busId);
    return (unsigned)needed < length ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

static void to_smi_process(const nvmlProcessInfo_t *info, void *entries, unsigned index)
{
    struct smi_process *entry = (struct smi_process *)entries + index;
    entry->detail = (nvmlProcessDetail_v1_t){.pid = info->pid,
                                             .usedGpuMemory = info->usedGpuMemory,
                                             .gpuInstanceId = info->gpuInstanceId,
                                             .computeInstanceId = info->computeInstanceId};
    if (nvmlSystemGetProcessName(info->pid, entry->name, sizeof entry->name) != NVML_SUCCESS)
        entry->name[0] = '\0';
}

static nvmlReturn_t compute_processes(nvmlDevice_t device, unsigned *count, void *entries)
{
    return list_processes_as(nvmlDeviceGetComputeRunningProcesses_v3, device, count, entries,
                             to_smi_process);
}

static nvmlReturn_t graphics_processes(nvmlDevice_t device, unsigned *count, void *entries)
{
    return list_processes_as(nvmlDeviceGetGraphicsRunningProcesses_v3, device, count, entries,
                             to_smi_process);
}

static nvmlReturn_t mps_processes(nvmlDevice_t device, unsigned *count, void *entries)
{
    return list_processes_as(nvmlDeviceGetMPSComputeRunningProcesses_v3, device, count, entries,
                             to_smi_process);
}

static nvmlReturn_t is_supported(nvmlDevice_t device, unsigned *supported)
{
    return rpc_cvSlotNumber(SLOT_IS_SUPPORTED, device, supported);
}

static nvmlReturn_t licence_state(nvmlDevice_t device, unsigned *state)
{
    return rpc_cvSlotNumber(SLOT_LICENCE_STATE, device, state);
}

static nvmlReturn_t host_link_generation(nvmlDevice_t device, unsigned *generation)
{
    return rpc_cvSlotNumber(SLOT_HOST_LINK_GENERATION, device, generation);
}

static nvmlReturn_t temperature_margin(nvmlDevice_t device, unsigned *degrees)
{
    return rpc_cvSlotNumber(SLOT_TEMPERATURE_MARGIN, device, degrees);
}

static nvmlReturn_t addressing_mode(nvmlDevice_t device, unsigned *mode)
{
    return rpc_cvSlotNumber(SLOT_ADDRESSING_MODE, device, mode);
}

static nvmlReturn_t gpu_part_number(nvmlDevice_t device, char *text, unsigned length)
{
    return rpc_cvSlotText(SLOT_GPU_PART_NUMBER, device, text, length);
}

static nvmlReturn_t fru_part_number(nvmlDevice_t device, char *text, unsigned length)
{
    return rpc_cvSlotText(SLOT_FRU_PART_NUMBER, device, text, length);
}

static const slot_function known_slots[COUNT_OF(unknown_slots)] = {
    [SLOT_LOG_LINE] = (slot_function)drop_log_line,
    [SLOT_OPERATION_MODE] = (slot_function)nvmlDeviceGetGpuOperationMode,
    [SLOT_DISPLAY_ACTIVE] = (slot_function)nvmlDeviceGetDisplayActive,
    [SLOT_POWER_LIMIT_CONSTRAINTS] = (slot_function)nvmlDeviceGetPowerManagementLimitConstraints,
    [SLOT_DEFAULT_POWER_LIMIT] = (slot_function)nvmlDeviceGetPowerManagementDefaultLimit,
    [SLOT_IS_SUPPORTED] = (slot_function)is_supported,
    [SLOT_BUS_ID_BY_INDEX] = (slot_function)bus_id_by_index,
    [SLOT_ENFORCED_POWER_LIMIT] = (slot_function)nvmlDeviceGetEnforcedPowerLimit,
    [SLOT_BOARD_PART_NUMBER] = (slot_function)nvmlDeviceGetBoardPartNumber,
    [SLOT_LICENCE_STATE] = (slot_function)licence_state,
    [SLOT_COMPUTE_PROCESSES] = (slot_function)compute_processes,
    [SLOT_GRAPHICS_PROCESSES] = (slot_function)graphics_processes,
    [SLOT_MPS_PROCESSES] = (slot_function)mps_processes,
    [SLOT_HOST_LINK_GENERATION] = (slot_function)host_link_generation,
    [SLOT_GPU_PART_NUMBER] = (slot_function)gpu_part_number,
    [SLOT_FRU_PART_NUMBER] = (slot_function)fru_part_number,
    [SLOT_TEMPERATURE_MARGIN] = (slot_function)temperature_margin,
    [SLOT_ADDRESSING_MODE] = (slot_function)addressing_mode,
    [SLOT_SET_PERSISTENCE_MODE] = (slot_function)nvmlDeviceSetPersistenceMode,
};

static void fill_table(void)
{
    size_t size = sizeof smi_table;
    memcpy(&smi_table[0], &size, sizeof size);
    for (size_t slot = 1; slot < COUNT_OF(smi_table); slot++)
        smi_table[slot] = known_slots[slot] ? known_slots[slot] : unknown_slots[slot];
}

nvmlReturn_t nvmlInternalGetExportTable(const void **table, const void *id)
{
    static pthread_once_t filled = PTHREAD_ONCE_INIT;
    if (!table || !id)
        return NVML_ERROR_INVALID_ARGUMENT;
    if (memcmp(id, SMI_TABLE_ID, TABLE_ID_BYTES) == 0) {
        pthread_once(&filled, fill_table);
        *table = smi_table;
        return NVML_SUCCESS;
    }
    char name[2 * TABLE_ID_BYTES + 1];
    for (size_t i = 0; i < TABLE_ID_BYTES; i++)
        snprintf(name + 2 * i, 3, "%02X", ((const uint8_t *)id)[i]);
    log_debug("NVML's private table %s is unknown", name);
    *table = NULL;
    return NVML_ERROR_INVALID_ARGUMENT;
}
