// A client sees its quota as the size of the GPU, and what its tenant cannot have as used.
#include "nvml/worker_calls.h"
#include "protocol/quota_view.h"

static void show_quota(unsigned long long *total, unsigned long long *available,
                       unsigned long long *used)
{
    uint64_t shown_total = *total;
    uint64_t shown_available = *available;
    show_gpu_limits(own_account->memory.program_holds, &shown_total, &shown_available);
    *total = shown_total;
    *available = shown_available;
    *used = sub_sat(shown_total, shown_available);
}

nvmlReturn_t worker_nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory)
{
    nvmlReturn_t outcome = driver_nvmlDeviceGetMemoryInfo(device, memory);
    if (!outcome && gpu_is_limited())
        show_quota(&memory->total, &memory->free, &memory->used);
    return outcome;
}

nvmlReturn_t worker_nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory)
{
    nvmlReturn_t outcome = driver_nvmlDeviceGetMemoryInfo_v2(device, memory);
    if (!outcome && gpu_is_limited()) {
        show_quota(&memory->total, &memory->free, &memory->used);
        memory->reserved = 0;
    }
    return outcome;
}
