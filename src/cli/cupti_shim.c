// Preloaded in place of NVIDIA's libcupti, which programs find by their own run path and which
// needs the real driver. Each function passes its arguments on to the client's (client/cupti).
#include <dlfcn.h>
#include <stdint.h>

#include "cupti_names.h"
#include "protocol/install.h"
#include "tables/export_tables.h"

#define NOT_INITIALIZED 15 // the header's prototypes would clash with the ones here

// It must load into any program of any container, so it asks for the oldest versions.
__asm__(".symver dlopen,dlopen@GLIBC_2.2.5");
__asm__(".symver dlsym,dlsym@GLIBC_2.2.5");

// No function of CUPTI that the client has takes more arguments, or other than whole numbers.
typedef int any_function(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t);

static int lack_client(void)
{
    return NOT_INITIALIZED;
}

static any_function *find(const char *name)
{
    void *client = dlopen(DRIVER_SONAME, RTLD_LAZY);
    __typeof__(cuGetExportTable) *get_table = client ? dlsym(client, "cuGetExportTable") : NULL;
    const struct culvert_table *table;
    bool found = get_table && !get_table((const void **)&table, (const CUuuid *)CULVERT_TABLE_ID) &&
                 table->size >= sizeof *table;
    return found ? table->cupti_function(name) : (void *)lack_client;
}

#define FORWARD(name)                                                                              \
    __attribute__((visibility("default"))) int name(uintptr_t a, uintptr_t b, uintptr_t c,         \
                                                    uintptr_t d, uintptr_t e, uintptr_t f)         \
    {                                                                                              \
        static any_function *_Atomic target;                                                       \
        if (!target)                                                                               \
            target = find(#name);                                                                  \
        return target(a, b, c, d, e, f);                                                           \
    }

EACH_CUPTI_FUNCTION(FORWARD)
