// The private table through which nvidia-smi makes some of its calls. Slot 0 is the table's size in
// bytes. It is undocumented and can change: these meanings come from the calls that reach this
// library, and from the open projects that docs/usage.md credits.
#pragma once
#include "nvml/private_calls.h"

#define SMI_TABLE_ID "\xc4\xfe\x3e\x6c\xc9\x8f\x6c\x4e\xa3\x27\xee\x69\x6e\x12\xf7\xc4"
#define TABLE_ID_BYTES 16

typedef void (*slot_function)(void);

enum smi_slot {
    SLOT_LOG_LINE = 26,
    SLOT_OPERATION_MODE = 29,
    SLOT_DISPLAY_ACTIVE = 31,
    SLOT_POWER_LIMIT_CONSTRAINTS = 46,
    SLOT_DEFAULT_POWER_LIMIT = 47,
    SLOT_IS_SUPPORTED = 72,
    SLOT_BUS_ID_BY_INDEX = 81,
    SLOT_ENFORCED_POWER_LIMIT = 108,
    SLOT_BOARD_PART_NUMBER = 149,
    SLOT_LICENCE_STATE = 189,
    SLOT_COMPUTE_PROCESSES = 213,
    SLOT_MPS_PROCESSES = 214,
    SLOT_GRAPHICS_PROCESSES = 215,
    SLOT_HOST_LINK_GENERATION = 230,
    SLOT_GPU_PART_NUMBER = 231,
    SLOT_FRU_PART_NUMBER = 237,
    SLOT_TEMPERATURE_MARGIN = 240,
    SLOT_ADDRESSING_MODE = 242,
    SLOT_SET_PERSISTENCE_MODE = 251
};

__attribute__((visibility("default"))) nvmlReturn_t nvmlInternalGetExportTable(const void **table,
                                                                               const void *id);
