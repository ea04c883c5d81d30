#include "worker/suspension_room.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <nvml.h>
#include <stdio.h>
#include <sys/file.h>

#include "base/clock.h"
#include "base/log.h"
#include "wire/own_account.h"
#include "worker/suspension_ties.h"

#define MARGIN_BYTES (128 * MIB)
#define PROCESS_LIMIT 1024
#define QUEUE_POLL_US 10000
// Any user can take the lock, so it must not keep a client out for good. No restore takes as long.
#define LONGEST_QUEUE_NS (300 * NS_PER_S)

struct gpu {
    char uuid[SUSPENSION_UUID_BYTES];
    nvmlMemory_v2_t before;
    uint64_t held;
    bool in_use;
};

static struct {
    __typeof__(nvmlInit_v2) *start;
    __typeof__(nvmlShutdown) *stop;
    __typeof__(nvmlDeviceGetHandleByUUID) *find;
    __typeof__(nvmlDeviceGetMemoryInfo_v2) *memory;
    __typeof__(nvmlDeviceGetComputeRunningProcesses_v3) *processes;
} nvml;

static bool started; // only briefly: a checkpoint and a restore must not meet NVML's open devices
static struct gpu gpus[SUSPENSION_GPU_LIMIT];
static int gpu_count;
static bool listed;    // NVML knows this process by its id, which it does not in some containers
static int queue = -1; // the driver's file, which all workers of the machine have in common

// NVML calls into the driver, which would block it. In a namespace of its own it gets another copy.
static void *load_apart(const char *path)
{
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) // which cannot be loaded twice
    return dlopen(path, RTLD_NOW | RTLD_LOCAL);
#else
    return dlmopen(LM_ID_NEWLM, path, RTLD_NOW | RTLD_LOCAL);
#endif
}

static bool load(const char *driver_file)
{
    static void *library;
    char path[PATH_MAX];
    const char *slash = strrchr(driver_file, '/');
    snprintf(path, sizeof path, "%.*slibnvidia-ml.so.1", slash ? (int)(slash - driver_file) + 1 : 0,
             driver_file);
    if (!library && !(library = load_apart(path))) {
        log_once(LOG_WARN, "a worker cannot load NVML: %s", dlerror());
        return false;
    }
    nvml.start = dlsym(library, "nvmlInit_v2");
    nvml.stop = dlsym(library, "nvmlShutdown");
    nvml.find = dlsym(library, "nvmlDeviceGetHandleByUUID");
    nvml.memory = dlsym(library, "nvmlDeviceGetMemoryInfo_v2");
    nvml.processes = dlsym(library, "nvmlDeviceGetComputeRunningProcesses_v3");
    if (queue < 0)
        queue = open(driver_file, O_RDONLY | O_CLOEXEC);
    return nvml.start && nvml.stop && nvml.find && nvml.memory && nvml.processes && queue >= 0;
}

static void stop(void)
{
    if (started)
        nvml.stop();
    started = false;
}

static nvmlReturn_t look(const struct gpu *gpu, nvmlDevice_t *device, nvmlMemory_v2_t *memory)
{
    *memory = (nvmlMemory_v2_t){.version = nvmlMemory_v2};
    nvmlReturn_t outcome = started ? NVML_SUCCESS : nvml.start();
    started = !outcome;
    if (!outcome)
        outcome = nvml.find(gpu->uuid, device);
    return outcome ? outcome : nvml.memory(*device, memory);
}

static void name(struct gpu *gpu, const char *prefix, const CUuuid *uuid)
{
    char *at = stpcpy(gpu->uuid, prefix);
    for (int i = 0; i < (int)sizeof uuid->bytes; i++)
        at += sprintf(at, i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x",
                      (uint8_t)uuid->bytes[i]);
}

static void find_own_use(struct gpu *gpu, nvmlDevice_t device)
{
    static nvmlProcessInfo_t processes[PROCESS_LIMIT];
    unsigned count = PROCESS_LIMIT;
    if (nvml.processes(device, &count, processes))
        return;
    for (unsigned i = 0; i < count; i++)
        if ((pid_t)processes[i].pid == getpid() && processes[i].usedGpuMemory <= gpu->before.total)
            gpu->held = larger(gpu->held, processes[i].usedGpuMemory);
}

static bool survey(struct gpu *gpu, CUdevice ordinal)
{
    CUuuid uuid;
    nvmlDevice_t device;
    if (ties_driver()->cuDeviceGetUuid_v2(&uuid, ordinal))
        return false;
    name(gpu, "GPU", &uuid);
    nvmlReturn_t outcome = look(gpu, &device, &gpu->before);
    if (outcome == NVML_ERROR_NOT_FOUND) {
        name(gpu, "MIG", &uuid);
        outcome = look(gpu, &device, &gpu->before);
    }
    if (outcome)
        log_once(LOG_WARN, "a worker cannot measure its GPU: NVML gave error %d", outcome);
    else
        find_own_use(gpu, device);
    return !outcome;
}

bool room_measure(const char *driver_file, uint32_t in_use, uint64_t *bytes)
{
    bool able = load(driver_file) && !ties_driver()->cuDeviceGetCount(&gpu_count) &&
                gpu_count <= SUSPENSION_GPU_LIMIT;
    uint64_t own = 0;
    uint64_t anyones = 0;
    for (int i = 0; able && i < gpu_count; i++) {
        gpus[i] = (struct gpu){.in_use = in_use >> i & 1};
        able = survey(&gpus[i], i);
        own += gpus[i].held;
        anyones += gpus[i].in_use ? gpus[i].before.used : 0;
    }
    stop();
    listed = own;
    *bytes = listed ? own : anyones;
    return able;
}

// Where NVML does not list the worker, it held what came free. A neighbour may have taken some of
// that meanwhile, so its charge counts too.
uint64_t room_settle(void)
{
    uint64_t charge = own_ledger->slots[own_account->terms.ledger_slot].gpu;
    uint64_t sum = 0;
    for (int i = 0; i < gpu_count; i++) {
        struct gpu *gpu = &gpus[i];
        nvmlDevice_t device;
        nvmlMemory_v2_t after;
        if (!listed) {
            uint64_t others =
                look(gpu, &device, &after) ? 0 : smaller(after.used, gpu->before.used);
            gpu->held = larger(gpu->before.used - others,
                               gpu->in_use ? smaller(charge, gpu->before.used) : 0);
        }
        sum += gpu->held;
    }
    stop();
    return sum;
}

// The margin shrinks for a worker that nearly fills the GPU.
static uint64_t need_of(const struct gpu *gpu)
{
    uint64_t capacity = larger(gpu->before.free + gpu->before.used, gpu->held);
    return gpu->held + smaller(MARGIN_BYTES, (capacity - gpu->held) / 2);
}

static bool has_room(void)
{
    for (int i = 0; i < gpu_count; i++) {
        nvmlDevice_t device;
        nvmlMemory_v2_t now;
        if (gpus[i].held && (look(&gpus[i], &device, &now) || now.free < need_of(&gpus[i]))) {
            memcpy(own_account->suspension.crowded_gpu, gpus[i].uuid, SUSPENSION_UUID_BYTES);
            own_account->suspension.needed_bytes = need_of(&gpus[i]);
            return false;
        }
    }
    return true;
}

bool room_claim(void)
{
    int64_t deadline = clock_ns() + LONGEST_QUEUE_NS;
    while (flock(queue, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK && clock_ns() < deadline)
        usleep(QUEUE_POLL_US);
    bool found = has_room();
    if (found)
        stop();
    else
        room_claimed();
    return found;
}

void room_claimed(void)
{
    flock(queue, LOCK_UN);
}
