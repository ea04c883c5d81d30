#include "nvml/reader.h"

#include <dlfcn.h>
#include <stdlib.h>

#define SPARE_ENTRIES 64 // more may start meanwhile
#define LIST_ATTEMPTS 4

bool nvml_reader_load(struct nvml_reader *reader, const char *path)
{
    void *library = dlopen(path, RTLD_LAZY | RTLD_LOCAL);
    return library && (reader->init = dlsym(library, "nvmlInit_v2")) &&
           (reader->count = dlsym(library, "nvmlDeviceGetCount_v2")) &&
           (reader->device = dlsym(library, "nvmlDeviceGetHandleByIndex_v2")) &&
           (reader->uuid = dlsym(library, "nvmlDeviceGetUUID")) &&
           (reader->name = dlsym(library, "nvmlDeviceGetName")) &&
           (reader->memory = dlsym(library, "nvmlDeviceGetMemoryInfo")) &&
           (reader->utilisation = dlsym(library, "nvmlDeviceGetUtilizationRates")) &&
           (reader->processes = dlsym(library, "nvmlDeviceGetComputeRunningProcesses_v3"));
}

nvmlReturn_t nvml_reader_list(struct nvml_reader *reader, nvmlDevice_t device, unsigned *count)
{
    nvmlReturn_t outcome = NVML_ERROR_INSUFFICIENT_SIZE;
    unsigned found = 1;
    for (int i = 0; i < LIST_ATTEMPTS && outcome == NVML_ERROR_INSUFFICIENT_SIZE; i++) {
        if (found > reader->capacity) {
            void *grown =
                reallocarray(reader->listed, found + SPARE_ENTRIES, sizeof *reader->listed);
            if (!grown)
                return NVML_ERROR_MEMORY;
            reader->listed = grown;
            reader->capacity = found + SPARE_ENTRIES;
        }
        found = reader->capacity;
        outcome = reader->processes(device, &found, reader->listed);
    }
    *count = 0;
    for (unsigned i = 0; !outcome && i < found && i < reader->capacity; i++)
        if (reader->listed[i].usedGpuMemory != (unsigned long long)NVML_VALUE_NOT_AVAILABLE)
            reader->listed[(*count)++] = reader->listed[i];
    return outcome;
}
