#include "worker/driver.h"

#include <dlfcn.h>

#include "tables/export_tables.h"

_Static_assert(sizeof(struct driver) == DRIVER_FUNCTIONS * sizeof(void *), "it is filled by index");

static union {
    struct driver named;
    void *indexed[DRIVER_FUNCTIONS];
} variants[2];

_Thread_local const struct driver *driver = &variants[0].named;

_Thread_local bool driver_is_per_thread;

static CUresult missing(void)
{
    return CUDA_ERROR_NOT_SUPPORTED;
}

// A worker on top of the client library would connect to a server, which would start another.
static bool is_culvert(void)
{
    const void *table;
    return driver->cuGetExportTable(&table, (const CUuuid *)CULVERT_TABLE_ID) == CUDA_SUCCESS;
}

const char *driver_load(const char *path)
{
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return dlerror();
    for (size_t i = 0; i < DRIVER_FUNCTIONS; i++) {
        for (size_t v = 0; v < COUNT_OF(variants); v++) {
            void *function = dlsym(library, driver_symbols[i][driver_symbols[i][1] ? v : 0]);
            variants[v].indexed[i] = function ? function : (void *)missing;
        }
    }
    return is_culvert() ? "the loader found culvert's own libcuda.so.1" : NULL;
}

void driver_select(bool per_thread_stream)
{
    driver = &variants[per_thread_stream].named;
    driver_is_per_thread = per_thread_stream;
}

struct driver *driver_table(bool per_thread_stream)
{
    return &variants[per_thread_stream].named;
}
