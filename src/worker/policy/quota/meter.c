// NVML's figure for this process, with what it has swapped out.
#include <stdio.h>
#include <unistd.h>

#include "nvml/reader.h"
#include "protocol/install.h"
#include "worker/policy/quota/parts.h"

static char path[PATH_MAX];
static struct nvml_reader nvml;
static bool has_started;
static nvmlDevice_t devices[64];
static unsigned device_count;
static atomic_bool was_listed; // else NVML may know this process by another id

const char *quota_locate_nvml(const char *driver_path)
{
    const char *slash = strrchr(driver_path, '/');
    snprintf(path, sizeof path, "%.*s" NVML_SONAME, slash ? (int)(slash + 1 - driver_path) : 0,
             driver_path);
    return gpu_is_limited() ? path : NULL;
}

// Not before the worker is confined: NVML keeps the devices open.
static void start(void)
{
    unsigned count = 0;
    has_started = true;
    if (!nvml_reader_load(&nvml, path) || nvml.init() || nvml.count(&count))
        return;
    for (unsigned i = 0; i < count && device_count < COUNT_OF(devices); i++)
        device_count += !nvml.device(i, &devices[device_count]);
}

bool meter_read(uint64_t *bytes)
{
    if (!has_started)
        start();
    unsigned self = (unsigned)getpid();
    *bytes = swapped_bytes(&own_account->swap);
    for (unsigned i = 0, count; i < device_count; i++) {
        if (nvml_reader_list(&nvml, devices[i], &count))
            return false;
        for (const nvmlProcessInfo_t *at = nvml.listed; at < nvml.listed + count; at++) {
            if (at->pid == self) {
                *bytes += at->usedGpuMemory;
                was_listed = true;
            }
        }
    }
    return was_listed;
}

bool meter_works(void)
{
    return was_listed;
}
