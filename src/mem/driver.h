// The driver, loaded at run time so that programs also start on machines without one.
#pragma once
#include <stdbool.h>

#include "base/numbers.h"
#include "mem/errors.h"
#include "protocol/cuda_api.h"

struct driver {
    void *library;   // NULL if there is no usable driver
    bool was_loaded; // by someone else, before us
    __typeof__(cuCtxGetCurrent) *current_context;
    __typeof__(cuCtxGetDevice) *current_device;
    __typeof__(cuCtxGetId) *context_id;
    __typeof__(cuCtxPopCurrent_v2) *pop_context;
    __typeof__(cuCtxPushCurrent_v2) *push_context;
    __typeof__(cuDevicePrimaryCtxGetState) *primary_state;
    __typeof__(cuDevicePrimaryCtxRelease_v2) *primary_release;
    __typeof__(cuDevicePrimaryCtxRetain) *primary_retain;
    __typeof__(cuDriverGetVersion) *version;
    __typeof__(cuGetErrorName) *error_name;
    __typeof__(cuGetExportTable) *export_table;
    __typeof__(cuGetProcAddress_v2) *find_function;
    __typeof__(cuIpcGetMemHandle) *ipc_export;
    __typeof__(cuPointerGetAttributes) *pointer_attributes;
    // Set by driver_bind_ipc.
    __typeof__(cuIpcOpenMemHandle_v2) *ipc_open;
    __typeof__(cuIpcCloseMemHandle) *ipc_close;
};

extern struct driver driver;

// What the driver knows about an address.
struct description {
    struct culvert_mem_info info;
    CUcontext context; // NULL if the memory outlives contexts
    uint64_t buffer_id;
};

bool driver_load(void);

// Call it after installing the hooks, so that the IPC cache's calls pass through them.
void driver_bind_ipc(void);

CUresult driver_describe(uint64_t address, struct description *description);

// Sets the error text, and returns CULVERT_MEM_DRIVER_FAILED.
enum culvert_mem_status driver_failed(const char *call, CUresult result);

static inline struct span extent_of(const struct culvert_mem_info *info)
{
    return (struct span){(uintptr_t)info->base, info->size};
}
