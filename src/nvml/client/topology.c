// These two act on the calling thread, not on the GPU, so they are done here.
#include <sched.h>
#include <string.h>

#include "nvml/client_calls.h"

static nvmlReturn_t pin_thread(const cpu_set_t *cores)
{
    return sched_setaffinity(0, sizeof *cores, cores) == 0 ? NVML_SUCCESS : NVML_ERROR_UNKNOWN;
}

nvmlReturn_t client_nvmlDeviceSetCpuAffinity(nvmlDevice_t device)
{
    unsigned long words[sizeof(cpu_set_t) / sizeof(unsigned long)];
    nvmlReturn_t outcome = nvmlDeviceGetCpuAffinity(device, sizeof words / sizeof *words, words);
    if (outcome)
        return outcome;
    cpu_set_t cores;
    memcpy(&cores, words, sizeof cores);
    return pin_thread(&cores);
}

nvmlReturn_t client_nvmlDeviceClearCpuAffinity(nvmlDevice_t device)
{
    unsigned index;
    nvmlReturn_t outcome = nvmlDeviceGetIndex(device, &index);
    if (outcome)
        return outcome;
    cpu_set_t cores;
    memset(&cores, 0xff, sizeof cores);
    return pin_thread(&cores);
}
