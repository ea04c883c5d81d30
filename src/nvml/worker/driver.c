#include "nvml/worker/driver.h"

#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "nvml/worker_calls.h"

static void *nvml_library;
static const char *cuda_name;

bool driver_open(const char *nvml, const char *cuda)
{
    cuda_name = cuda;
    nvml_library = dlopen(nvml, RTLD_LAZY);
    return nvml_library != NULL;
}

void *driver_symbol(const char *name)
{
    return dlsym(nvml_library, name);
}

static void write_uuid(const CUuuid *uuid, char text[UUID_TEXT_BYTES])
{
    char *at = stpcpy(text, "GPU");
    for (size_t i = 0; i < sizeof uuid->bytes; i++) {
        if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10)
            *at++ = '-';
        at += snprintf(at, 3, "%02x", (unsigned char)uuid->bytes[i]);
    }
}

// Only the driver knows its order, fastest first, and all that CUDA_VISIBLE_DEVICES may hold.
unsigned driver_cuda_devices(char (*uuids)[UUID_TEXT_BYTES], unsigned capacity)
{
    void *cuda = dlopen(cuda_name, RTLD_LAZY);
    if (!cuda) {
        log_warn("NVML shows no device, since CUDA cannot be loaded: %s", dlerror());
        return 0;
    }
    __typeof__(cuInit) *init = dlsym(cuda, "cuInit");
    __typeof__(cuDeviceGet) *get_device = dlsym(cuda, "cuDeviceGet");
    // For a MIG instance, the first version gives the GPU that holds it.
    __typeof__(cuDeviceGetUuid) *get_uuid = dlsym(cuda, "cuDeviceGetUuid");
    if (!init || !get_device || !get_uuid || init(0) != CUDA_SUCCESS)
        return 0;
    unsigned count = 0;
    CUdevice device;
    CUuuid uuid;
    while (count < capacity && get_device(&device, (int)count) == CUDA_SUCCESS &&
           get_uuid(&uuid, device) == CUDA_SUCCESS)
        write_uuid(&uuid, uuids[count++]);
    return count;
}

// As cuDriverGetVersion does, this reports no more than culvert was built for.
nvmlReturn_t worker_nvmlSystemGetCudaDriverVersion_v2(int *cudaDriverVersion)
{
    nvmlReturn_t outcome = driver_nvmlSystemGetCudaDriverVersion_v2(cudaDriverVersion);
    if (!outcome && *cudaDriverVersion > CUDA_VERSION)
        *cudaDriverVersion = CUDA_VERSION;
    return outcome;
}
