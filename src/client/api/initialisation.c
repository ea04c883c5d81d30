// Starting CUDA, and the calls that work before it has started.
#include <stdio.h>

#include "client/api/devices.h"
#include "client/cupti/functions.h"
#include "client/hostmem/hooks.h"
#include "client/hostmem/weights.h"
#include "client/profile/profile.h"
#include "client/rpc/channels.h"
#include "client/rpc/stats.h"
#include "os/process.h"
#include "tables/export_tables.h"
#include "tables/symbols.h"

#define LOG_DUMP_BYTES 25600 // the most that the driver keeps

extern void *const entry_addresses[SYMBOL_COUNT];
extern void *_Atomic entry_targets[SYMBOL_COUNT];

// Unlike NVIDIA's other tools, cuda-gdb asks for no private table, so it is known by its name.
static bool runs_under_cuda_gdb(void)
{
    static const char debugger[] = "cuda-gdb"; // its variants add a suffix
    char name[PROCESS_NAME_BYTES] = "";
    pid_t tracer = process_tracer();
    if (tracer)
        process_name(tracer, name);
    return strncmp(name, debugger, strlen(debugger)) == 0;
}

static CUresult initialise(void)
{
    if (runs_under_cuda_gdb())
        warn_of_unsupported_tools();
    stats_start();
    channels_start();
    struct call call;
    call_begin(&call, CALL_cuInit);
    put_word(&call.message, 0);
    call.starts_connection = true;
    CUresult result = call_end(&call, call_send(&call));
    if (result)
        return result;
    host_memory_start();
    connection.refusal = CUDA_SUCCESS;
    if (!(result = devices_survey(&connection.device_count)))
        profile_start();
    return result;
}

CUresult client_cuInit(unsigned flags)
{
    if (flags)
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = connection.refusal ? connection_start(initialise) : CUDA_SUCCESS;
    if (!result)
        weights_start();
    return result;
}

// Without a server this still succeeds, so that the program goes on to cuInit and hears why.
CUresult client_cuDriverGetVersion(int *version)
{
    if (!version)
        return CUDA_ERROR_INVALID_VALUE;
    const struct status *status = connection_started() ? connection.status : connection_greet();
    *version =
        status && status->driver_version < CUDA_VERSION ? status->driver_version : CUDA_VERSION;
    return CUDA_SUCCESS;
}

static const struct error_text *server_text(CUresult code)
{
    const struct status *status = connection_started() ? connection.status : connection_greet();
    for (size_t i = 0; status && i < min_u64(status->error_count, ERROR_TEXT_LIMIT); i++) {
        const struct error_text *text = &status->errors[i];
        if (text->code == (int)code && !text->name[sizeof text->name - 1] &&
            !text->description[sizeof text->description - 1])
            return text;
    }
    return NULL;
}

CUresult client_cuGetErrorName(CUresult code, const char **name)
{
    if (!name)
        return CUDA_ERROR_INVALID_VALUE;
    *name = error_name_of(code);
    const struct error_text *text = *name ? NULL : server_text(code);
    if (text)
        *name = text->name;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult client_cuGetErrorString(CUresult code, const char **description)
{
    if (!description)
        return CUDA_ERROR_INVALID_VALUE;
    const struct error_text *text = server_text(code);
    *description = text ? text->description : error_name_of(code);
    return *description ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static void *entry_address(int symbol)
{
    return entry_addresses[symbol];
}

CUresult client_cuGetProcAddress_v2(const char *name, void **function, int version,
                                    cuuint64_t flags, CUdriverProcAddressQueryResult *status)
{
    return symbol_resolve(name, function, version, flags, status, entry_address);
}

// With no status to tell of a missing function, this version returns an error for it.
CUresult client_cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags)
{
    CUresult result = symbol_resolve(name, function, version, flags, NULL, entry_address);
    return result || *function ? result : CUDA_ERROR_NOT_FOUND;
}

static CUresult redirect(const char *symbol, void *replacement, void **original)
{
    if (!symbol || !replacement || !original)
        return CUDA_ERROR_INVALID_VALUE;
    for (size_t i = 0; i < SYMBOL_COUNT; i++) {
        if (strcmp(symbol_names[i], symbol) != 0)
            continue;
        void *target = entry_targets[i];
        do
            *original = target;
        while (!atomic_compare_exchange_weak(&entry_targets[i], &target, replacement));
        return CUDA_SUCCESS;
    }
    return CUDA_ERROR_NOT_FOUND;
}

CUresult client_cuGetExportTable(const void **table, const CUuuid *id)
{
    static const struct culvert_table own_table = {sizeof own_table, redirect, cupti_function};
    if (!table || !id || memcmp(id, CULVERT_TABLE_ID, sizeof *id) != 0)
        return export_table_find(table, id);
    *table = &own_table;
    return CUDA_SUCCESS;
}

CUresult client_cuLogsDumpToFile(CUlogIterator *iterator, const char *path, unsigned flags)
{
    char text[LOG_DUMP_BYTES] = "";
    size_t size = sizeof text;
    CUresult result =
        path ? rpc_cuLogsDumpToMemory(iterator, text, &size, flags) : CUDA_ERROR_INVALID_VALUE;
    FILE *file = result ? NULL : fopen(path, "we");
    if (!file)
        return result ? result : CUDA_ERROR_OPERATING_SYSTEM;
    fwrite(text, 1, strnlen(text, min_u64(size, sizeof text)), file);
    return fclose(file) == 0 ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM;
}
