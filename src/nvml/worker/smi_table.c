// Passes on the few slots of nvidia-smi's table that have no public equivalent and only read.
#include "nvml/smi_table.h"

#include "nvml/worker/driver.h"
#include "nvml/worker_calls.h"

typedef nvmlReturn_t number_reader(nvmlDevice_t device, unsigned *number);
typedef nvmlReturn_t text_reader(nvmlDevice_t device, char *text, unsigned length);

static slot_function real_slot(unsigned slot)
{
    __typeof__(nvmlInternalGetExportTable) *get_table = driver_symbol("nvmlInternalGetExportTable");
    const void *table = NULL;
    if (!get_table || get_table(&table, SMI_TABLE_ID) != NVML_SUCCESS || !table)
        return NULL;
    size_t size;
    memcpy(&size, table, sizeof size);
    return slot < size / sizeof(slot_function) ? ((const slot_function *)table)[slot] : NULL;
}

nvmlReturn_t worker_cvSlotNumber(unsigned int slot, nvmlDevice_t device, unsigned int *number)
{
    bool known = slot == SLOT_IS_SUPPORTED || slot == SLOT_LICENCE_STATE ||
                 slot == SLOT_HOST_LINK_GENERATION || slot == SLOT_TEMPERATURE_MARGIN ||
                 slot == SLOT_ADDRESSING_MODE;
    if (!known || !device || !number)
        return NVML_ERROR_INVALID_ARGUMENT;
    number_reader *reader = (number_reader *)real_slot(slot);
    return reader ? reader(device, number) : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t worker_cvSlotText(unsigned int slot, nvmlDevice_t device, char *text,
                               unsigned int length)
{
    if ((slot != SLOT_GPU_PART_NUMBER && slot != SLOT_FRU_PART_NUMBER) || !device || !text)
        return NVML_ERROR_INVALID_ARGUMENT;
    text_reader *reader = (text_reader *)real_slot(slot);
    return reader ? reader(device, text, length) : NVML_ERROR_NOT_SUPPORTED;
}
