#include "tables/export_tables.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/numbers.h"
#include "tables/slots.h"
#include "tables/unknown_slots.h"

#define UUID_TEXT_BYTES (2 * sizeof(CUuuid) + 1)
#define UNKNOWN_TABLES_NAMED 64
// The first that CUPTI and NVIDIA's other tools ask for.
#define TOOLS_TABLE_ID "\x2c\x8e\x0a\xd8\x07\x10\xab\x4e\x90\xdd\x54\x71\x9f\xe5\xf7\x4b"

enum table_number {
    RUNTIME,
    TOOL_FLAGS,
    TOOL_CONTEXT,
    CONTEXT_STORAGE,
    CONTEXT_CHECKS,
    HANDSHAKE,
    ERROR_REPORTS,
    IDENTITIES,
    MODULE_CONTENTS,
    MATRIX_LIBRARY,
    COMPILE_CACHE,
    TABLE_COUNT
};

struct table {
    const char *id;
    size_t slot_count;
    bool optional; // its callers carry on when a slot refuses
    const void *slots[SLOT_LIMIT];
};

_Static_assert(TABLE_COUNT <= TABLE_LIMIT, "unknown_slots.S has too few functions");

extern const char unknown_slots[];
static struct table tables[TABLE_COUNT];

static CUresult succeed(void)
{
    return CUDA_SUCCESS;
}

static CUresult load_wrapped_module(CUmodule *module, const void *wrapper)
{
    return cuModuleLoadData(module, wrapper);
}

static CUresult load_bare_module(const void *fatbin, CUmodule *module)
{
    return cuModuleLoadData(module, fatbin);
}

// The runtime reads these flags on every call, to see whether a profiler wants a callback.
static CUresult tool_call_flags(void **flags, size_t *count)
{
    static uint32_t none[1024];
    *flags = none;
    *count = COUNT_OF(none);
    return CUDA_SUCCESS;
}

static CUresult tool_domain_flags(void **flags, size_t *count)
{
    static uint32_t none[14];
    *flags = none;
    *count = COUNT_OF(none);
    return CUDA_SUCCESS;
}

static CUresult check_context(CUcontext context, uint32_t *finding)
{
    (void)context;
    *finding = 0;
    return CUDA_SUCCESS;
}

static CUresult handshake(uint32_t version, uint64_t seconds, uint64_t answer[2])
{
    const void *addresses[] = {tables[RUNTIME].slots, tables[HANDSHAKE].slots, handshake};
    return handshake_answer(version, seconds, addresses, answer);
}

// The null stream's token must not be null.
static CUresult stream_token(CUcontext context, CUstream stream, CUstream *token)
{
    (void)context;
    *token = stream ? stream : CU_STREAM_LEGACY;
    return CUDA_SUCCESS;
}

static CUresult stream_id(CUcontext context, CUstream token, unsigned long long *id)
{
    (void)context;
    return cuStreamGetId(token, id);
}

// Returns the number of functions, not an error code.
static unsigned each_function(CUcontext context, CUmodule module,
                              void (*visit)(void *user, CUfunction function, void *unused),
                              void *user)
{
    (void)context;
    unsigned count = 0;
    if (cuModuleGetFunctionCount(&count, module) || !count)
        return 0;
    CUfunction *functions = calloc(count, sizeof(CUfunction));
    if (!functions || cuModuleEnumerateFunctions(functions, count, module))
        count = 0;
    for (unsigned i = 0; i < count; i++) {
        cuFuncLoad(functions[i]);
        if (visit)
            visit(user, functions[i], NULL);
    }
    free(functions);
    return count;
}

static struct table tables[TABLE_COUNT] = {
    [RUNTIME] = {RUNTIME_TABLE_ID,
                 13,
                 false,
                 {[1] = load_wrapped_module,
                  [RUNTIME_TABLE_PRIMARY_CONTEXT] = tables_primary_context,
                  [6] = load_wrapped_module,
                  [7] = succeed,
                  [8] = load_bare_module,
                  [12] = succeed}},
    [TOOL_FLAGS] = {"\xa0\x94\x79\x8c\x2e\x74\x2e\x74\x93\xf2\x08\x00\x20\x0c\x0a\x66",
                    7,
                    false,
                    {[2] = tool_call_flags, [6] = tool_domain_flags}},
    [TOOL_CONTEXT] = {"\x42\xd8\x5a\x81\x23\xf6\xcb\x47\x82\x98\xf6\xe7\x8a\x3a\xec\xdc",
                      3,
                      false,
                      {[2] = cuCtxGetCurrent}},
    [CONTEXT_STORAGE] = {"\xc6\x93\x33\x6e\x11\x21\xdf\x11\xa8\xc3\x68\xf3\x55\xd8\x95\x93",
                         4,
                         false,
                         {context_storage_put, context_storage_delete, context_storage_get}},
    [CONTEXT_CHECKS] = {"\x26\x3e\x88\x60\x7c\xd2\x61\x43\x92\xf6\xbb\xd5\x00\x6d\xfa\x7e",
                        15,
                        false,
                        {[2] = check_context, [3] = succeed}},
    [HANDSHAKE] = {"\xd4\x08\x20\x55\xbd\xe6\x70\x4b\x8d\x34\xba\x12\x3c\x66\xe1\xf2",
                   3,
                   false,
                   {[1] = handshake}},
    [ERROR_REPORTS] = {"\xf8\xcf\xf9\x51\x21\x46\x8b\x4e\xb9\xe2\xfb\x46\x9e\x7c\x0d\xd9", 3, true},
    [IDENTITIES] = {"\x21\x31\x8c\x60\x97\x14\x32\x48\x8c\xa6\x41\xff\x73\x24\xc8\xf2",
                    93,
                    false,
                    {[4] = cuCtxGetId, [39] = stream_id, [51] = stream_token}},
    [MODULE_CONTENTS] = {"\x6e\x16\x3f\xbe\xb9\x58\x44\x4d\x83\x5c\xe1\x82\xaf\xf1\x99\x1e",
                         99,
                         false,
                         {[7] = each_function}},
    [MATRIX_LIBRARY] = {"\x17\x34\xdc\x26\x80\x0d\x47\x45\x87\x26\xc0\xf1\xe7\xdd\x8b\xca", 17,
                        true},
    [COMPILE_CACHE] = {"\xda\x91\x51\xd3\x3a\xe6\xcc\x41\xa5\xc0\x4f\x26\xd5\x33\xe3\x28", 7, true},
};

static const char *uuid_text(const char *id, char text[UUID_TEXT_BYTES])
{
    for (size_t i = 0; i < sizeof(CUuuid); i++)
        snprintf(text + 2 * i, 3, "%02X", (uint8_t)id[i]);
    return text;
}

CUresult unknown_slot_called(unsigned number);
CUresult unknown_slot_called(unsigned number)
{
    static atomic_bool said[TABLE_LIMIT * SLOT_LIMIT];
    const struct table *table = &tables[number / SLOT_LIMIT];
    char text[UUID_TEXT_BYTES];
    if (!atomic_exchange(&said[number], true))
        log_line(table->optional ? LOG_DEBUG : LOG_WARN,
                 "slot %u of the private driver table %s is not supported", number % SLOT_LIMIT,
                 uuid_text(table->id, text));
    return CUDA_ERROR_NOT_SUPPORTED;
}

// Slot 0 holds the table's size in bytes, unless it is a function.
static void fill_tables(void)
{
    for (size_t t = 0; t < TABLE_COUNT; t++) {
        const void **slots = tables[t].slots;
        if (!slots[0])
            slots[0] = (void *)(tables[t].slot_count * sizeof *slots);
        for (size_t i = 1; i < SLOT_LIMIT; i++)
            if (!slots[i])
                slots[i] = unknown_slots + (t * SLOT_LIMIT + i) * UNKNOWN_SLOT_BYTES;
    }
}

void warn_of_unsupported_tools(void)
{
    log_once(
        LOG_WARN,
        "Nsight, compute-sanitizer, cuda-gdb and NVIDIA's own CUPTI cannot see the GPU through "
        "culvert, so ignore what they say of it; run them on the GPU's machine without "
        "culvert, or use your framework's profiler under `culvert run`");
}

static void name_unknown_table(const CUuuid *id)
{
    static _Atomic uint64_t said[UNKNOWN_TABLES_NAMED];
    uint64_t hash = hash_bytes(0, id, sizeof *id);
    char text[UUID_TEXT_BYTES];
    if (atomic_exchange(&said[hash % UNKNOWN_TABLES_NAMED], hash) == hash)
        return;
    if (memcmp(id, TOOLS_TABLE_ID, sizeof *id) == 0)
        warn_of_unsupported_tools();
    else
        log_warn("the private driver table %s is not supported", uuid_text(id->bytes, text));
}

CUresult export_table_find(const void **table, const CUuuid *id)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_tables);
    if (!table || !id)
        return CUDA_ERROR_INVALID_VALUE;
    for (size_t t = 0; t < TABLE_COUNT; t++) {
        if (memcmp(tables[t].id, id, sizeof *id) == 0) {
            *table = tables[t].slots;
            return CUDA_SUCCESS;
        }
    }
    if (memcmp(id, CULVERT_TABLE_ID, sizeof *id) != 0)
        name_unknown_table(id);
    *table = NULL;
    return CUDA_ERROR_NOT_SUPPORTED;
}
