// The client's memory in the worker. What is registered at an alias may come to be registered at
// its home too.
#include <unistd.h>

#include "base/log.h"
#include "worker/core/address_space.h"
#include "worker/core/files.h"
#include "worker/objects/registry.h"
#include "worker/policy/quota/host.h"

// The home is the data of the alias's record. Returns the one that it had.
static void *set_home(uint64_t alias, void *home, bool only_first)
{
    struct object *registration = object_lock(HANDLE(HANDLE_host_memory, alias));
    void *before = registration ? registration->data : home;
    if (registration && !(only_first && before))
        registration->data = home;
    objects_unlock();
    return before;
}

// A gateway sends no file if the quota has no room for it, and the client should hear why.
CUresult worker_cvMapHost(file_id file, uint64_t offset, struct span home, int placement,
                          uint64_t *alias)
{
    int descriptor = file_take(file);
    CUresult result = host_charge(HOST_SET_ASIDE, home.size);
    if (!result) {
        result = descriptor < 0 ? CUDA_ERROR_OPERATING_SYSTEM
                                : address_space_map(descriptor, offset, home, placement, alias);
        host_refund(HOST_SET_ASIDE, home.size);
    }
    if (descriptor >= 0)
        close(descriptor);
    return result;
}

CUresult worker_cvUnmapHost(uint64_t home, uint64_t alias, uint64_t size)
{
    CUresult result = address_space_unmap(home, alias, size);
    host_refund(HOST_SET_ASIDE, 0);
    return result;
}

CUresult worker_cuMemHostUnregister(void *start)
{
    void *home = set_home((uintptr_t)start, NULL, true);
    CUresult result = driver->cuMemHostUnregister(start);
    return !result && home ? driver->cuMemHostUnregister(home) : result;
}

// The pages are pinned already, so this passes by the quota.
CUresult worker_cvExposeHost(uint64_t alias, uint64_t home)
{
    const unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
    const struct object *registration = object_lock(HANDLE(HANDLE_host_memory, alias));
    size_t size = registration ? registration->size : 0;
    CUcontext context =
        size && registration->owner ? (CUcontext)registration->owner->handle.value : NULL;
    objects_unlock();
    if (!context || !address_space_open(pages_of(home, size)) ||
        set_home(alias, (void *)home, true))
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = context_enter(context);
    if (!result &&
        tracked_driver->cuMemHostRegister_v2((void *)home, size, flags)) // it may be read-only
        result = tracked_driver->cuMemHostRegister_v2((void *)home, size,
                                                      flags | CU_MEMHOSTREGISTER_READ_ONLY);
    if (result) {
        set_home(alias, NULL, false);
        log_debug("host memory could not be exposed to kernels: error %d", result);
    }
    return result;
}

CUresult worker_cvMayPin(uint64_t size, int is_optional)
{
    return host_may_pin(size, is_optional);
}

CUresult worker_cvDrain(void)
{
    void *scratch;
    CUresult result = driver->cuMemHostAlloc(&scratch, 1, 0);
    return result ? result : driver->cuMemFreeHost(scratch);
}
