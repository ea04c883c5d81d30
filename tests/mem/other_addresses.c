// Turns the simulator into a driver whose cuGetProcAddress gives addresses that it does not export.
// One such function goes through the exported one, and the other does not.
#include "allocation.h"

CUresult __real_symbol_resolve(const char *name, void **function, int version, cuuint64_t flags,
                               CUdriverProcAddressQueryResult *status, void *(*address_of)(int));

static CUresult allocate_by_export(CUdeviceptr *address, size_t size)
{
    return cuMemAlloc_v2(address, size);
}

static CUresult free_directly(CUdeviceptr address)
{
    ENTER(NEED_GOOD_CONTEXT);
    struct allocation *found = allocation_at(address);
    return found ? allocation_free(found) : CUDA_SUCCESS;
}

CUresult __wrap_symbol_resolve(const char *name, void **function, int version, cuuint64_t flags,
                               CUdriverProcAddressQueryResult *status, void *(*address_of)(int))
{
    TRY(__real_symbol_resolve(name, function, version, flags, status, address_of));
    if (strcmp(name, "cuMemAlloc") == 0)
        *function = allocate_by_export;
    if (strcmp(name, "cuMemFree") == 0)
        *function = free_directly;
    return CUDA_SUCCESS;
}
