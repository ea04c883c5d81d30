// The processes on a simulated device are this one's siblings that have started the simulated
// driver: for an NVML worker, the CUDA workers of its server.
#include <limits.h>
#include <stdlib.h>

#include "devices.h"
#include "ledger.h"
#include "nvml/worker/lists.h"

#define PROCESS_LIMIT 1024

// CULVERT_SIM_BLIND_NVML lists none, as in a container.
static unsigned find_users(nvmlDevice_t device, nvmlProcessInfo_t users[PROCESS_LIMIT])
{
    unsigned pids[PROCESS_LIMIT];
    unsigned count =
        !device || getenv("CULVERT_SIM_BLIND_NVML") ? 0 : ledger_members(pids, PROCESS_LIMIT);
    for (unsigned i = 0; i < count; i++)
        users[i] = (nvmlProcessInfo_t){pids[i], ledger_use_of(device->physical, pids[i]), UINT_MAX,
                                       UINT_MAX};
    return count;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned int *infoCount,
                                                     nvmlProcessInfo_t *infos)
{
    nvmlProcessInfo_t users[PROCESS_LIMIT];
    nvmlReturn_t outcome = check_query(device, infoCount);
    return outcome ? outcome
                   : give_list(users, find_users(device, users), sizeof *users, infoCount, infos);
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
    unsigned count = plist->mode == 0 ? find_users(device, users) : 0; // mode 0 is compute
    for (unsigned i = 0; i < count; i++)
        details[i] =
            (nvmlProcessDetail_v1_t){users[i].pid, users[i].usedGpuMemory, UINT_MAX, UINT_MAX, 0};
    return give_list(details, count, sizeof *details, &plist->numProcArrayEntries,
                     plist->procArray);
}
