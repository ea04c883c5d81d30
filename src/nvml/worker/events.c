#include "nvml/worker/handles.h"
#include "nvml/worker_calls.h"

nvmlReturn_t worker_nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *data,
                                        unsigned int timeoutms)
{
    nvmlReturn_t outcome = driver_nvmlEventSetWait_v2(set, data, timeoutms);
    if (!outcome)
        data->device = id_of(data->device, HANDLE_DEVICE);
    return outcome;
}

nvmlReturn_t worker_nvmlEventSetFree(nvmlEventSet_t set)
{
    nvmlReturn_t outcome = driver_nvmlEventSetFree(set);
    if (!outcome)
        handle_forget(set);
    return outcome;
}
