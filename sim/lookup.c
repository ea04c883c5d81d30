// What a program needs to load the simulator in place of the driver: entry points by version, the
// private tables and the names of errors. All are shared with the client.
#include <dlfcn.h>

#include "context.h"
#include "device.h"
#include "tables/export_tables.h"
#include "tables/symbols.h"

static CUresult not_simulated(void)
{
    return CUDA_ERROR_NOT_SUPPORTED;
}

// The runtime looks up every function at start, and gives up if one that it needs is null.
static void *address_of(int symbol)
{
    Dl_info self;
    void *library = dladdr(address_of, &self) ? dlopen(self.dli_fname, RTLD_NOW) : NULL;
    void *function = library ? dlsym(library, symbol_names[symbol]) : NULL;
    return function ? function : (void *)not_simulated;
}

CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status)
{
    return symbol_resolve(name, function, version, flags, status, address_of);
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags)
{
    TRY(cuGetProcAddress_v2(name, function, version, flags, NULL));
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult tables_primary_context(CUcontext *context, CUdevice device)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    return ANSWER(context, context_primary(device));
}

CUresult cuGetExportTable(const void **table, const CUuuid *id)
{
    return export_table_find(table, id);
}

CUresult cuGetErrorName(CUresult error, const char **name)
{
    TRY(ANSWER(name, error_name_of(error)));
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// The name without its prefix: not NVIDIA's wording, but enough to tell the two calls apart.
CUresult cuGetErrorString(CUresult error, const char **text)
{
    TRY(cuGetErrorName(error, text));
    *text += strlen(error ? "CUDA_ERROR_" : "CUDA_");
    return CUDA_SUCCESS;
}
