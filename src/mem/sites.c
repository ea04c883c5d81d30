#include "mem/sites.h"

#include <assert.h>
#include <dlfcn.h>
#include <stdio.h>

#include "mem/driver.h"

static_assert(sizeof(struct site) == SITE_BYTES, "thunks.S steps through the sites");

extern char site_thunks[SITE_LIMIT][THUNK_BYTES];

struct site sites[SITE_LIMIT];
unsigned site_count;

struct site *site_at(const void *address)
{
    for (unsigned i = 0; i < site_count; i++)
        if (sites[i].address == address)
            return &sites[i];
    return NULL;
}

void *site_thunk(const struct site *site)
{
    return site_thunks[site - sites];
}

static bool add(const struct call *call, const char *symbol, void *address)
{
    const struct site *known = site_at(address);
    if (known)
        return known->handler == call->handler ||
               FAIL(false, "%s and %s are the same code, so their calls cannot be told apart",
                    known->symbol, symbol);
    if (site_count == SITE_LIMIT)
        return FAIL(false, "there are more than %d entry points to hook", SITE_LIMIT);
    struct site *site = &sites[site_count++];
    *site = (struct site){call->handler, address, address, (uint8_t)call->traits, ""};
    memcpy(site->symbol, symbol, strnlen(symbol, sizeof site->symbol - 1));
    return true;
}

static void *find_symbol(void *library, const char *symbol)
{
    void *address = dlsym(library, symbol);
    if (!address)
        dlerror(); // or the program would take it for its own
    return address;
}

bool sites_add_exported(void *library, const struct call *calls)
{
    static const char *const suffixes[] = {"", "_v2", "_ptsz"};
    for (const struct call *call = calls; call->name; call++) {
        for (size_t i = call->traits & FROM_V2 ? 1 : 0; i < COUNT_OF(suffixes); i++) {
            char symbol[sizeof sites->symbol];
            snprintf(symbol, sizeof symbol, "%s%s", call->name, suffixes[i]);
            void *address = find_symbol(library, symbol);
            if (address && !add(call, symbol, address))
                return false;
        }
    }
    return true;
}

// Calls that a driver lacks may all lead to one function that refuses.
static bool is_exported(const struct call *call)
{
    char symbol[sizeof sites->symbol];
    snprintf(symbol, sizeof symbol, "%s%s", call->name, call->traits & FROM_V2 ? "_v2" : "");
    return find_symbol(driver.library, symbol);
}

bool sites_add_unexported(const struct call *calls)
{
    static const cuuint64_t streams[] = {CU_GET_PROC_ADDRESS_LEGACY_STREAM,
                                         CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM};
    int newest = 0;
    driver.version(&newest);
    // Between them, these releases have every version of every hooked call.
    const int releases[] = {3020, 4000, 10020, 11030, (int)min_u64(newest, CUDA_VERSION)};
    for (const struct call *call = calls; call->name; call++) {
        size_t choices = is_exported(call) ? COUNT_OF(releases) * COUNT_OF(streams) : 0;
        for (size_t i = 0; i < choices; i++) {
            void *address = NULL;
            CUdriverProcAddressQueryResult status;
            CUresult result = driver.find_function(call->name, &address, releases[i / 2],
                                                   streams[i % 2], &status);
            if (!result && address && !add(call, call->name, address))
                return false;
        }
    }
    return true;
}
