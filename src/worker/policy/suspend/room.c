#include "worker/policy/suspend/room.h"

#include <stdio.h>

#include "base/log.h"
#include "protocol/account.h"
#include "worker/policy/suspend/blockers.h"
#include "worker/policy/suspend/nvml.h"

struct gpu {
    char uuid[SUSPENSION_UUID_BYTES];
    struct gpu_reading before;
    uint64_t held;
    bool in_use;
};

static struct gpu gpus[SUSPENSION_GPU_LIMIT];
static int gpu_count;
static bool listed; // NVML knows this process

static int read_as(struct gpu *gpu, const char *prefix, const CUuuid *uuid)
{
    char *at = stpcpy(gpu->uuid, prefix);
    for (int i = 0; i < (int)sizeof uuid->bytes; i++)
        at += sprintf(at, i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x",
                      (uint8_t)uuid->bytes[i]);
    return nvml_read(gpu->uuid, &gpu->before);
}

static bool survey(struct gpu *gpu, CUdevice device)
{
    CUuuid uuid;
    if (native_driver->cuDeviceGetUuid_v2(&uuid, device))
        return false;
    int error = read_as(gpu, "GPU", &uuid);
    if (!error || !read_as(gpu, "MIG", &uuid))
        return true;
    log_once(LOG_WARN, "a worker cannot measure its GPU: NVML gave error %d", error);
    return false;
}

bool room_measure(const char *driver_file, uint32_t in_use, uint64_t *bytes)
{
    bool able = driver_file && nvml_load(driver_file) &&
                !native_driver->cuDeviceGetCount(&gpu_count) && gpu_count <= SUSPENSION_GPU_LIMIT;
    uint64_t own = 0;
    uint64_t anyones = 0;
    for (int i = 0; able && i < gpu_count; i++) {
        gpus[i] = (struct gpu){.in_use = in_use >> i & 1};
        able = survey(&gpus[i], i);
        own += gpus[i].before.own;
        anyones += gpus[i].in_use ? gpus[i].before.used : 0;
    }
    nvml_stop();
    listed = own;
    *bytes = listed ? own : anyones;
    return able;
}

// A neighbour may have taken some of what came free, so the worker's charge counts too.
static uint64_t infer_held(const struct gpu *gpu)
{
    uint64_t charge = sub_sat(own_ledger->slots[own_account->terms.ledger_slot].gpu,
                              swapped_bytes(&own_account->swap));
    struct gpu_reading after = {0};
    nvml_read(gpu->uuid, &after);
    return max_u64(gpu->before.used - min_u64(after.used, gpu->before.used),
                   gpu->in_use ? min_u64(charge, gpu->before.used) : 0);
}

uint64_t room_settle(void)
{
    uint64_t sum = 0;
    for (int i = 0; i < gpu_count; i++) {
        gpus[i].held = listed ? gpus[i].before.own : infer_held(&gpus[i]);
        sum += gpus[i].held;
    }
    nvml_stop();
    return sum;
}

// The margin shrinks for a worker that nearly fills the GPU.
static uint64_t need_of(const struct gpu *gpu)
{
    uint64_t capacity = gpu->before.free + gpu->before.used;
    uint64_t whole = gpu->held + own_account->swap.gpus[gpu - gpus].swapped;
    return gpu->held + min_u64(piece_bytes_for(capacity), sub_sat(capacity, whole) / 2);
}

bool room_read(unsigned device, uint64_t *needed, uint64_t *available)
{
    struct gpu_reading now;
    if ((int)device >= gpu_count || nvml_read(gpus[device].uuid, &now))
        return false;
    *needed = gpus[device].in_use || gpus[device].held ? need_of(&gpus[device]) : 0;
    *available = now.free;
    return true;
}

bool room_read_free(const char *driver_file, unsigned device, uint64_t *available)
{
    struct gpu gpu;
    if (!driver_file || !nvml_load(driver_file) || !survey(&gpu, (CUdevice)device))
        return false;
    *available = gpu.before.free;
    return true;
}

uint32_t room_devices(void)
{
    uint32_t devices = 0;
    for (int i = 0; i < gpu_count; i++)
        devices |= (uint32_t)(gpus[i].in_use || gpus[i].held) << i;
    return devices;
}

void room_name_crowded(unsigned device, uint64_t needed)
{
    memcpy(own_account->suspension.crowded_gpu, gpus[device].uuid, SUSPENSION_UUID_BYTES);
    own_account->suspension.needed_bytes = needed;
}
