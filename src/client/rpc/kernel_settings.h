// cuBLAS reads and then sets a few attributes of each of its kernels. What it has read shows that
// the driver will accept the settings, and none changes any other attribute.
#pragma once
#include "client/state/functions.h"

struct kernel_setting {
    CUfunction kernel;
    CUdevice device;
    int attribute;
    int value;
    bool has_precedent;
    uint32_t known; // a bit for each attribute whose value was remembered
    int values[CU_FUNC_ATTRIBUTE_MAX];
};

// These go before the setting and after it is on record. They need the state lock. Without the
// first, the other two do nothing.
void kernel_setting_begin(struct kernel_setting *setting);
void kernel_setting_end(struct kernel_setting *setting);

bool kernel_setting_is_valid(const struct kernel_setting *setting);
