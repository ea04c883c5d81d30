// Registered memory. What is registered at an alias may come to be registered at its home too.
#include <pthread.h>

#include "base/handle_map.h"
#include "base/log.h"
#include "worker/address_space.h"
#include "worker/contexts.h"
#include "worker/driver.h"
#include "worker/quota.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct handle_map homes; // by the alias of each registration that has been exposed

static void *take_home(const void *alias)
{
    pthread_mutex_lock(&lock);
    void *home = alias ? handle_map_take(&homes, (uintptr_t)alias) : NULL;
    pthread_mutex_unlock(&lock);
    return home;
}

// A home that is still listed went with its context.
CUresult worker_cuMemHostRegister_v2(void *start, size_t size, unsigned flags)
{
    CUresult result = driver->cuMemHostRegister_v2(start, size, flags);
    if (!result)
        take_home(start);
    return result;
}

CUresult worker_cuMemHostUnregister(void *start)
{
    CUresult result = driver->cuMemHostUnregister(start);
    void *home = result ? NULL : take_home(start);
    return home ? driver->cuMemHostUnregister(home) : result;
}

// Needs the lock.
static CUresult register_at_home(uint64_t alias, uint64_t home)
{
    const unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
    struct span registered = {0};
    CUcontext context = NULL;
    CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                   CU_POINTER_ATTRIBUTE_RANGE_SIZE, CU_POINTER_ATTRIBUTE_CONTEXT};
    void *answers[] = {&registered.start, &registered.size, &context};
    driver->cuPointerGetAttributes(COUNT_OF(asked), asked, answers, alias);
    if (!context || registered.start != alias || !address_space_is_clients(registered) ||
        handle_map_get(&homes, alias) || !address_space_open(pages_of(home, registered.size)))
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = context_enter(context);
    if (result || !handle_map_put(&homes, alias, (void *)home))
        return result ? result : CUDA_ERROR_OUT_OF_MEMORY;
    quota_pages_are_charged = true;
    result = driver->cuMemHostRegister_v2((void *)home, registered.size, flags);
    if (result) // its file may be read-only
        result = driver->cuMemHostRegister_v2((void *)home, registered.size,
                                              flags | CU_MEMHOSTREGISTER_READ_ONLY);
    quota_pages_are_charged = false;
    if (result)
        handle_map_take(&homes, alias);
    return result;
}

CUresult worker_cvExposeHost(uint64_t alias, uint64_t home)
{
    pthread_mutex_lock(&lock);
    CUresult result = register_at_home(alias, home);
    pthread_mutex_unlock(&lock);
    if (result)
        log_debug("host memory could not be exposed to kernels: error %d", result);
    return result;
}

CUresult worker_cvDrain(void)
{
    void *scratch;
    CUresult result = driver->cuMemHostAlloc(&scratch, 1, 0);
    return result ? result : driver->cuMemFreeHost(scratch);
}
