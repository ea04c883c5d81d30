// The processes on a simulated device are this one's siblings that have loaded the simulated
// driver: for an NVML worker, the CUDA workers of its server.
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "devices.h"
#include "nvml/worker/lists.h"

#define PROCESS_LIMIT 256

static bool has_mapped(long pid, const char *library)
{
    char line[PATH_MAX + 128];
    snprintf(line, sizeof line, "/proc/%ld/maps", pid);
    FILE *maps = fopen(line, "re");
    if (!maps)
        return false;
    bool found = false;
    while (!found && fgets(line, sizeof line, maps))
        found = strstr(line, library);
    fclose(maps);
    return found;
}

static unsigned find_users(nvmlProcessInfo_t users[PROCESS_LIMIT])
{
    char text[PROCESS_LIMIT * 8];
    snprintf(text, sizeof text, "/proc/%d/task/%d/children", getppid(), getppid());
    FILE *siblings = fopen(text, "re");
    if (!siblings)
        return 0;
    char *rest = fgets(text, sizeof text, siblings);
    fclose(siblings);
    unsigned count = 0;
    for (long pid; rest && count < PROCESS_LIMIT && (pid = strtol(rest, &rest, 10));)
        if (has_mapped(pid, "culvert-sim/libcuda") && !has_mapped(pid, "culvert-sim/libnvidia-ml"))
            users[count++] = (nvmlProcessInfo_t){
                (unsigned)pid, (unsigned long long)NVML_VALUE_NOT_AVAILABLE, UINT_MAX, UINT_MAX};
    return count;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned int *infoCount,
                                                     nvmlProcessInfo_t *infos)
{
    nvmlProcessInfo_t users[PROCESS_LIMIT];
    nvmlReturn_t outcome = check_query(device, infoCount);
    return outcome ? outcome : give_list(users, find_users(users), sizeof *users, infoCount, infos);
}

nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v3(nvmlDevice_t device, unsigned int *infoCount,
                                                      nvmlProcessInfo_t *infos)
{
    (void)infos;
    return answer_number(device, infoCount, 0);
}

nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v3(nvmlDevice_t device,
                                                        unsigned int *infoCount,
                                                        nvmlProcessInfo_t *infos)
{
    (void)infos;
    return answer_number(device, infoCount, 0);
}

nvmlReturn_t nvmlDeviceGetRunningProcessDetailList(nvmlDevice_t device,
                                                   nvmlProcessDetailList_t *plist)
{
    nvmlReturn_t outcome = check_query(device, plist);
    if (outcome)
        return outcome;
    nvmlProcessInfo_t users[PROCESS_LIMIT];
    nvmlProcessDetail_v1_t details[PROCESS_LIMIT];
    unsigned count = plist->mode == 0 ? find_users(users) : 0; // mode 0 is compute
    for (unsigned i = 0; i < count; i++)
        details[i] =
            (nvmlProcessDetail_v1_t){users[i].pid, users[i].usedGpuMemory, UINT_MAX, UINT_MAX, 0};
    return give_list(details, count, sizeof *details, &plist->numProcArrayEntries,
                     plist->procArray);
}
