#include "nvml/client/processes.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "nvml/client/connection.h"
#include "nvml/client_calls.h"

nvmlReturn_t
list_processes_as(process_lister *list, nvmlDevice_t device, unsigned *count, void *entries,
                  void (*convert)(const nvmlProcessInfo_t *info, void *entries, unsigned index))
{
    if (!count || !*count || !entries)
        return list(device, count, NULL);
    unsigned capacity = *count;
    nvmlProcessInfo_t *infos = calloc(capacity, sizeof *infos);
    if (!infos)
        return NVML_ERROR_MEMORY;
    nvmlReturn_t outcome = list(device, count, infos);
    for (unsigned i = 0; !outcome && i < *count && i < capacity; i++)
        convert(&infos[i], entries, i);
    free(infos);
    return outcome;
}

static void to_version_1(const nvmlProcessInfo_t *info, void *entries, unsigned index)
{
    ((nvmlProcessInfo_v1_t *)entries)[index] =
        (nvmlProcessInfo_v1_t){info->pid, info->usedGpuMemory};
}

nvmlReturn_t client_nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t device,
                                                         unsigned int *infoCount,
                                                         nvmlProcessInfo_v1_t *infos)
{
    return list_processes_as(nvmlDeviceGetComputeRunningProcesses_v3, device, infoCount, infos,
                             to_version_1);
}

nvmlReturn_t client_nvmlDeviceGetGraphicsRunningProcesses(nvmlDevice_t device,
                                                          unsigned int *infoCount,
                                                          nvmlProcessInfo_v1_t *infos)
{
    return list_processes_as(nvmlDeviceGetGraphicsRunningProcesses_v3, device, infoCount, infos,
                             to_version_1);
}

nvmlReturn_t client_nvmlDeviceGetMPSComputeRunningProcesses(nvmlDevice_t device,
                                                            unsigned int *infoCount,
                                                            nvmlProcessInfo_v1_t *infos)
{
    return list_processes_as(nvmlDeviceGetMPSComputeRunningProcesses_v3, device, infoCount, infos,
                             to_version_1);
}

static nvmlReturn_t check_version(const unsigned *version, unsigned expected)
{
    if (!is_initialised())
        return NVML_ERROR_UNINITIALIZED;
    if (!version)
        return NVML_ERROR_INVALID_ARGUMENT;
    return *version == expected ? NVML_SUCCESS : NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
}

nvmlReturn_t client_nvmlDeviceGetRunningProcessDetailList(nvmlDevice_t device,
                                                          nvmlProcessDetailList_t *plist)
{
    nvmlReturn_t outcome = check_version(plist ? &plist->version : NULL, nvmlProcessDetailList_v1);
    if (outcome)
        return outcome;
    return rpc_cvProcessDetails(device, plist->mode, &plist->numProcArrayEntries, plist->procArray);
}

nvmlReturn_t
client_nvmlDeviceGetProcessesUtilizationInfo(nvmlDevice_t device,
                                             nvmlProcessesUtilizationInfo_t *procesesUtilInfo)
{
    nvmlProcessesUtilizationInfo_t *list = procesesUtilInfo;
    nvmlReturn_t outcome =
        check_version(list ? &list->version : NULL, nvmlProcessesUtilizationInfo_v1);
    if (outcome)
        return outcome;
    return rpc_cvProcessSamples(device, list->lastSeenTimeStamp, &list->processSamplesCount,
                                list->procUtilArray);
}

// The lists hold this pid namespace's ids, so the names are here too.
nvmlReturn_t client_nvmlSystemGetProcessName(unsigned int pid, char *name, unsigned int length)
{
    if (!is_initialised())
        return NVML_ERROR_UNINITIALIZED;
    if (!name || !length)
        return NVML_ERROR_INVALID_ARGUMENT;
    char text[PATH_MAX];
    snprintf(text, sizeof text, "/proc/%u/cmdline", pid);
    int file = open(text, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return NVML_ERROR_NOT_FOUND;
    ssize_t got = read(file, text, sizeof text - 1);
    close(file);
    if (got <= 0)
        return NVML_ERROR_NOT_FOUND;
    text[got] = '\0';
    snprintf(name, length, "%s", text);
    return NVML_SUCCESS;
}
