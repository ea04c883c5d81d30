#include "mem/ipc_handle.h"

#include <inttypes.h>
#include <pthread.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/clock.h"
#include "mem/driver.h"
#include "mem/setup.h"

#define HANDLE_FORMAT 0x316d7663 // "cvm1"

static uint64_t identity;
static _Atomic uint64_t exports;

// Process ids repeat, in time and between containers.
static void pick_identity(void)
{
    uint64_t chance = 0;
    if (getrandom(&chance, sizeof chance, GRND_NONBLOCK) != sizeof chance)
        chance = (uint64_t)clock_ns();
    identity = hash_word(chance, (uint64_t)getpid()) | 1;
}

static void start_identity(void)
{
    pick_identity();
    pthread_atfork(NULL, NULL, pick_identity);
}

static uint64_t own_identity(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_identity);
    return identity;
}

enum culvert_mem_status ipc_require_driver(void)
{
    const struct setup *setup = setup_once();
    return driver.library ? CULVERT_MEM_OK
                          : FAIL(CULVERT_MEM_DRIVER_FAILED, "%s", setup->why_no_hooks);
}

enum culvert_mem_status culvert_mem_ipc_export(const void *pointer,
                                               struct culvert_mem_ipc_handle *handle)
{
    if (!handle)
        return FAIL_NULL("the handle");
    enum culvert_mem_status status = ipc_require_driver();
    if (status)
        return status;
    struct description memory;
    CUresult result = driver_describe((uintptr_t)pointer, &memory);
    if (result)
        return driver_failed("cuPointerGetAttributes", result);
    if (memory.info.type != CULVERT_MEM_DEVICE || !memory.context)
        return FAIL(CULVERT_MEM_INVALID, "%p cannot be exported; allocate it with cuMemAlloc",
                    pointer);
    CUipcMemHandle exported;
    uint64_t base = (uintptr_t)memory.info.base;
    if ((result = driver.ipc_export(&exported, base)))
        return driver_failed("cuIpcGetMemHandle", result);
    *handle = (struct culvert_mem_ipc_handle){.format = HANDLE_FORMAT,
                                              .device = memory.info.device,
                                              .exporter = own_identity(),
                                              .sequence = ++exports,
                                              .buffer_id = memory.buffer_id,
                                              .base = base,
                                              .size = memory.info.size,
                                              .offset = (uintptr_t)pointer - base};
    memcpy(handle->driver_handle, &exported, sizeof handle->driver_handle);
    return CULVERT_MEM_OK;
}

enum culvert_mem_status ipc_handle_check(const struct culvert_mem_ipc_handle *handle)
{
    if (!handle || handle->format != HANDLE_FORMAT || !handle->exporter || handle->device < 0 ||
        handle->offset >= handle->size || handle->base + handle->size < handle->base)
        return FAIL(CULVERT_MEM_INVALID,
                    "this is no IPC handle; pass all the bytes that culvert_mem_ipc_export gave");
    return ipc_require_driver();
}

bool ipc_handle_is_own(const struct culvert_mem_ipc_handle *handle)
{
    return handle->exporter == own_identity();
}

enum culvert_mem_status ipc_handle_check_own(const struct culvert_mem_ipc_handle *handle)
{
    struct description memory;
    CUresult result = driver_describe(handle->base, &memory);
    if (result)
        return driver_failed("cuPointerGetAttributes", result);
    return memory.info.size && memory.buffer_id == handle->buffer_id
               ? CULVERT_MEM_OK
               : ipc_handle_fail_stale(handle);
}

enum culvert_mem_status ipc_handle_fail_stale(const struct culvert_mem_ipc_handle *handle)
{
    return FAIL(CULVERT_MEM_STALE_HANDLE,
                "the exporter has freed its memory at %#" PRIx64 "; ask it for a new handle",
                handle->base);
}
