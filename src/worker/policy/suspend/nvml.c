// NVML calls into the driver, which holds its callers during a suspension. So it is loaded in a
// namespace of its own, with other copies of the driver and of libc. Two copies of libc would mix
// up their thread-specific data, so it has a thread of its own too, which never ends.
#include "worker/policy/suspend/nvml.h"

#include <dlfcn.h>
#include <limits.h>
#include <nvml.h>
#include <semaphore.h>
#include <stdio.h>

#include "base/log.h"
#include "base/numbers.h"
#include "os/thread.h"

#define PROCESS_LIMIT 1024

static struct {
    __typeof__(nvmlInit_v2) *start;
    __typeof__(nvmlShutdown) *stop;
    __typeof__(nvmlDeviceGetHandleByUUID) *find;
    __typeof__(nvmlDeviceGetMemoryInfo_v2) *memory;
    __typeof__(nvmlDeviceGetComputeRunningProcesses_v3) *processes;
} nvml;

static struct {
    nvmlReturn_t (*run)(void);
    const char *subject;
    struct gpu_reading reading;
    nvmlReturn_t outcome;
    sem_t given;
    sem_t done;
} job;

static bool started;

static _Noreturn void *run_jobs(void *unused)
{
    (void)unused;
    for (;;) {
        if (sem_wait(&job.given) != 0)
            continue;
        job.outcome = job.run();
        sem_post(&job.done);
    }
}

static nvmlReturn_t run_aside(nvmlReturn_t (*run)(void), const char *subject)
{
    job.run = run;
    job.subject = subject;
    sem_post(&job.given);
    while (sem_wait(&job.done) != 0)
        ;
    return job.outcome;
}

static void *open_apart(const char *path)
{
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) // which cannot be loaded twice
    return dlopen(path, RTLD_NOW | RTLD_LOCAL);
#else
    return dlmopen(LM_ID_NEWLM, path, RTLD_NOW | RTLD_LOCAL);
#endif
}

static nvmlReturn_t load(void)
{
    static void *library;
    if (!library && !(library = open_apart(job.subject))) {
        log_once(LOG_WARN, "a worker cannot load NVML: %s", dlerror());
        return NVML_ERROR_LIBRARY_NOT_FOUND;
    }
    nvml.start = dlsym(library, "nvmlInit_v2");
    nvml.stop = dlsym(library, "nvmlShutdown");
    nvml.find = dlsym(library, "nvmlDeviceGetHandleByUUID");
    nvml.memory = dlsym(library, "nvmlDeviceGetMemoryInfo_v2");
    nvml.processes = dlsym(library, "nvmlDeviceGetComputeRunningProcesses_v3");
    return nvml.start && nvml.stop && nvml.find && nvml.memory && nvml.processes
               ? NVML_SUCCESS
               : NVML_ERROR_FUNCTION_NOT_FOUND;
}

bool nvml_load(const char *driver_file)
{
    static bool has_thread;
    if (!has_thread) {
        sem_init(&job.given, 0, 0);
        sem_init(&job.done, 0, 0);
        has_thread = thread_start("culvert-nvml", run_jobs, NULL);
    }
    char path[PATH_MAX];
    const char *slash = strrchr(driver_file, '/');
    int folder_length = slash ? (int)(slash - driver_file) + 1 : 0;
    snprintf(path, sizeof path, "%.*slibnvidia-ml.so.1", folder_length, driver_file);
    return has_thread && !run_aside(load, path);
}

static uint64_t own_use(nvmlDevice_t device, uint64_t total)
{
    static nvmlProcessInfo_t processes[PROCESS_LIMIT];
    unsigned count = PROCESS_LIMIT;
    if (nvml.processes(device, &count, processes))
        return 0;
    for (unsigned i = 0; i < count; i++)
        if ((pid_t)processes[i].pid == getpid() && processes[i].usedGpuMemory <= total)
            return processes[i].usedGpuMemory;
    return 0;
}

static nvmlReturn_t read_memory(void)
{
    nvmlDevice_t device;
    nvmlMemory_v2_t memory = {.version = nvmlMemory_v2};
    nvmlReturn_t outcome = started ? NVML_SUCCESS : nvml.start();
    started = !outcome;
    if (!outcome)
        outcome = nvml.find(job.subject, &device);
    if (!outcome)
        outcome = nvml.memory(device, &memory);
    if (!outcome)
        job.reading = (struct gpu_reading){memory.free, memory.used, own_use(device, memory.total)};
    return outcome;
}

int nvml_read(const char uuid[SUSPENSION_UUID_BYTES], struct gpu_reading *reading)
{
    nvmlReturn_t outcome = run_aside(read_memory, uuid);
    if (!outcome)
        *reading = job.reading;
    return outcome;
}

void nvml_stop(void)
{
    if (started)
        run_aside(nvml.stop, NULL);
    started = false;
}
