// The private tables that NVIDIA's libraries get from cuGetExportTable. They are undocumented; what
// is known of them comes from ZLUDA, Lupine and the calls that reach this code.
//
// The slots call the public driver functions of the library that they are linked into, which must
// use -Bsymbolic and define tables_primary_context().
#pragma once
#include "protocol/cuda_api.h"

// Slot 2 gives the primary context. The worker uses the real driver's.
#define RUNTIME_TABLE_ID "\x6b\xd5\xfb\x6c\x5b\xf4\xe7\x4a\x89\x87\xd9\x39\x12\xfd\x9d\xf9"
#define RUNTIME_TABLE_PRIMARY_CONTEXT 2

// Only culvert's client library has this table, so it also tells that from a real driver.
#define CULVERT_TABLE_ID "culvert-client-1"

struct culvert_table {
    size_t size;
    // Sends later calls of an exported symbol, however it was found, to `replacement`, without
    // changing its code. `original` is stored first. Calls made inside the client are not sent.
    CUresult (*redirect)(const char *symbol, void *replacement, void **original);
    // The client's version of a function of CUPTI, or else one that refuses.
    void *(*cupti_function)(const char *name);
};

CUresult export_table_find(const void **table, const CUuuid *id);

// Says once that NVIDIA's tools cannot work, and what to do instead.
void warn_of_unsupported_tools(void);

// The primary context's handle, without starting it.
CUresult tables_primary_context(CUcontext *context, CUdevice device);

// Runs the destructors of a context's local storage. Call it before the context is destroyed or
// reset, with no lock held: they call the driver.
void context_storage_release(CUcontext context);
