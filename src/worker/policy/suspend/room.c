#include "worker/policy/suspend/room.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>

#include "base/clock.h"
#include "base/log.h"
#include "protocol/account.h"
#include "worker/policy/suspend/blockers.h"
#include "worker/policy/suspend/nvml.h"

#define MARGIN_BYTES (128 * MIB)
#define QUEUE_POLL_US 10000
// Any user can take the lock, so it must not keep a client out for good. No restore takes as long.
#define LONGEST_QUEUE_NS (120 * NS_PER_S)

struct gpu {
    char uuid[SUSPENSION_UUID_BYTES];
    struct gpu_reading before;
    uint64_t held;
    bool in_use;
};

static struct gpu gpus[SUSPENSION_GPU_LIMIT];
static int gpu_count;
static bool listed;    // NVML knows this process
static int queue = -1; // the driver's file, which all workers of the machine have in common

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
    if (queue < 0)
        queue = open(driver_file, O_RDONLY | O_CLOEXEC);
    bool able = queue >= 0 && nvml_load(driver_file) &&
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
    uint64_t charge = own_ledger->slots[own_account->terms.ledger_slot].gpu;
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
    uint64_t capacity = max_u64(gpu->before.free + gpu->before.used, gpu->held);
    return gpu->held + min_u64(MARGIN_BYTES, (capacity - gpu->held) / 2);
}

static bool has_room(void)
{
    for (int i = 0; i < gpu_count; i++) {
        struct gpu_reading now;
        if (gpus[i].held && (nvml_read(gpus[i].uuid, &now) || now.free < need_of(&gpus[i]))) {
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
        nvml_stop();
    else
        room_claimed();
    return found;
}

void room_claimed(void)
{
    flock(queue, LOCK_UN);
}
