// The lists that name processes. Each is fetched whole, since the client's share of it, and so the
// room that the client needs, is known only once the ids are translated.
#include <stdlib.h>

#include "nvml/worker/lists.h"
#include "nvml/worker/pids.h"
#include "nvml/worker_calls.h"
#include "protocol/quota_view.h"

#define FIRST_CAPACITY 256U
#define FETCH_ATTEMPTS 4

struct query {
    nvmlReturn_t (*fetch)(const struct query *query, unsigned *count, void *entries);
    size_t unit;
    size_t pid_offset;
    size_t memory_offset; // zero if the entries have none
    nvmlDevice_t device;
    nvmlReturn_t (*running)(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos);
    unsigned long long since;
    unsigned mode;
    bool none_is_an_error;
};

// The caller frees `entries`, whatever the outcome.
static nvmlReturn_t fetch_whole(const struct query *query, char **entries, unsigned *found)
{
    nvmlReturn_t outcome = NVML_ERROR_INSUFFICIENT_SIZE;
    unsigned capacity = FIRST_CAPACITY;
    for (int i = 0; i < FETCH_ATTEMPTS && outcome == NVML_ERROR_INSUFFICIENT_SIZE; i++) {
        free(*entries);
        *entries = calloc(capacity, query->unit);
        if (!*entries)
            return NVML_ERROR_MEMORY;
        *found = capacity;
        outcome = query->fetch(query, found, *entries);
        if (!outcome && *found > capacity)
            outcome = NVML_ERROR_INSUFFICIENT_SIZE;
        capacity = 2 * (unsigned)max_u64(*found, capacity); // more may start meanwhile
    }
    return outcome;
}

static unsigned keep_clients_own(const struct query *query, char *entries, unsigned found)
{
    unsigned kept = 0;
    for (unsigned i = 0; i < found; i++) {
        char *entry = entries + i * query->unit;
        if (pid_for_client((unsigned *)(entry + query->pid_offset)))
            memmove(entries + kept++ * query->unit, entry, query->unit);
    }
    return kept;
}

// The lists and the quota's figures are read at different moments, but monitors insist that they
// add up.
static void fit_into_used(const struct query *query, char *entries, unsigned count)
{
    nvmlMemory_t memory;
    if (!query->memory_offset || !gpu_is_limited() ||
        worker_nvmlDeviceGetMemoryInfo(query->device, &memory))
        return;
    for (unsigned i = 0; i < count; i++) {
        unsigned long long *held = (void *)(entries + i * query->unit + query->memory_offset);
        if (*held != (unsigned long long)NVML_VALUE_NOT_AVAILABLE)
            memory.used -= *held = min_u64(*held, memory.used);
    }
}

static nvmlReturn_t answer(const struct query *query, unsigned *count, void *output)
{
    char *entries = NULL;
    unsigned found;
    nvmlReturn_t outcome = fetch_whole(query, &entries, &found);
    if (!outcome) {
        found = keep_clients_own(query, entries, found);
        fit_into_used(query, entries, found);
        outcome = give_list(entries, found, query->unit, count, output);
    }
    free(entries);
    return !outcome && !found && query->none_is_an_error ? NVML_ERROR_NOT_FOUND : outcome;
}

static nvmlReturn_t fetch_running(const struct query *query, unsigned *count, void *entries)
{
    return query->running(query->device, count, entries);
}

static nvmlReturn_t answer_running(__typeof__(driver_nvmlDeviceGetComputeRunningProcesses_v3) *list,
                                   nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos)
{
    struct query query = {.fetch = fetch_running,
                          .unit = sizeof *infos,
                          .pid_offset = offsetof(nvmlProcessInfo_t, pid),
                          .memory_offset = offsetof(nvmlProcessInfo_t, usedGpuMemory),
                          .device = device,
                          .running = list};
    return answer(&query, count, infos);
}

nvmlReturn_t worker_nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device,
                                                            unsigned int *infoCount,
                                                            nvmlProcessInfo_t *infos)
{
    return answer_running(driver_nvmlDeviceGetComputeRunningProcesses_v3, device, infoCount, infos);
}

nvmlReturn_t worker_nvmlDeviceGetGraphicsRunningProcesses_v3(nvmlDevice_t device,
                                                             unsigned int *infoCount,
                                                             nvmlProcessInfo_t *infos)
{
    return answer_running(driver_nvmlDeviceGetGraphicsRunningProcesses_v3, device, infoCount,
                          infos);
}

nvmlReturn_t worker_nvmlDeviceGetMPSComputeRunningProcesses_v3(nvmlDevice_t device,
                                                               unsigned int *infoCount,
                                                               nvmlProcessInfo_t *infos)
{
    return answer_running(driver_nvmlDeviceGetMPSComputeRunningProcesses_v3, device, infoCount,
                          infos);
}

static nvmlReturn_t fetch_details(const struct query *query, unsigned *count, void *entries)
{
    nvmlProcessDetailList_t list = {nvmlProcessDetailList_v1, query->mode, *count, entries};
    nvmlReturn_t outcome = driver_nvmlDeviceGetRunningProcessDetailList(query->device, &list);
    *count = list.numProcArrayEntries;
    return outcome;
}

nvmlReturn_t worker_cvProcessDetails(nvmlDevice_t device, unsigned int mode, unsigned int *count,
                                     nvmlProcessDetail_v1_t *details)
{
    struct query query = {.fetch = fetch_details,
                          .unit = sizeof *details,
                          .pid_offset = offsetof(nvmlProcessDetail_v1_t, pid),
                          .memory_offset = offsetof(nvmlProcessDetail_v1_t, usedGpuMemory),
                          .device = device,
                          .mode = mode};
    return answer(&query, count, details);
}

static nvmlReturn_t fetch_utilization(const struct query *query, unsigned *count, void *entries)
{
    return driver_nvmlDeviceGetProcessUtilization(query->device, entries, count, query->since);
}

nvmlReturn_t worker_nvmlDeviceGetProcessUtilization(nvmlDevice_t device,
                                                    nvmlProcessUtilizationSample_t *utilization,
                                                    unsigned int *processSamplesCount,
                                                    unsigned long long lastSeenTimeStamp)
{
    struct query query = {.fetch = fetch_utilization,
                          .unit = sizeof *utilization,
                          .pid_offset = offsetof(nvmlProcessUtilizationSample_t, pid),
                          .device = device,
                          .since = lastSeenTimeStamp,
                          .none_is_an_error = true};
    return answer(&query, processSamplesCount, utilization);
}

static nvmlReturn_t fetch_samples(const struct query *query, unsigned *count, void *entries)
{
    nvmlProcessesUtilizationInfo_t list = {nvmlProcessesUtilizationInfo_v1, *count, query->since,
                                           entries};
    nvmlReturn_t outcome = driver_nvmlDeviceGetProcessesUtilizationInfo(query->device, &list);
    *count = list.processSamplesCount;
    return outcome;
}

nvmlReturn_t worker_cvProcessSamples(nvmlDevice_t device, unsigned long long since,
                                     unsigned int *count, nvmlProcessUtilizationInfo_v1_t *samples)
{
    struct query query = {.fetch = fetch_samples,
                          .unit = sizeof *samples,
                          .pid_offset = offsetof(nvmlProcessUtilizationInfo_v1_t, pid),
                          .device = device,
                          .since = since,
                          .none_is_an_error = true};
    return answer(&query, count, samples);
}
