#include "tables/symbols.h"

#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "protocol/install.h"

static int compare_name(const void *name, const void *lookup)
{
    return strcmp(name, ((const struct symbol_lookup *)lookup)->base_name);
}

// Asking a client's driver connects to its server, which older functions do not need.
static bool driver_lacks(int version)
{
    int newest = 0;
    return version > OLDEST_DRIVER && (cuDriverGetVersion(&newest) || version > newest);
}

CUresult symbol_resolve(const char *name, void **function, int version, cuuint64_t flags,
                        CUdriverProcAddressQueryResult *status, void *(*address_of)(int symbol))
{
    if (!name || !function || driver_lacks(version) ||
        flags > CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM)
        return CUDA_ERROR_INVALID_VALUE;
    const struct symbol_lookup *at =
        bsearch(name, symbol_lookups, LOOKUP_COUNT, sizeof *at, compare_name);
    CUdriverProcAddressQueryResult found =
        at ? CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    if (!at)
        log_debug("cuGetProcAddress: no function is named %s", name);
    while (at && at > symbol_lookups && compare_name(name, at - 1) == 0)
        at--;
    if (at && at->since > version && driver_lacks(at->since))
        found = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    // The last match is the newest, and a per-thread variant if one is wanted.
    *function = NULL;
    for (; at && at < symbol_lookups + LOOKUP_COUNT && compare_name(name, at) == 0; at++) {
        if (at->since <= version &&
            (!at->per_thread || flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM)) {
            *function = address_of(at->symbol);
            found = CU_GET_PROC_ADDRESS_SUCCESS;
        }
    }
    if (status)
        *status = found;
    return CUDA_SUCCESS;
}

const char *error_name_of(CUresult code)
{
    for (int i = 0; i < ERROR_NAME_COUNT; i++)
        if (error_names[i].code == code)
            return error_names[i].name;
    return NULL;
}
