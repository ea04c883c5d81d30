// The private export tables.
#include "context.h"
#include "device.h"

static CUresult get_primary_handle(CUcontext *context, CUdevice device)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    return ANSWER(context, context_primary(device));
}

CUresult cuGetExportTable(const void **table, const CUuuid *id)
{
    static const void *const runtime_table[13] = {(void *)sizeof runtime_table, NULL,
                                                  get_primary_handle};
    static const char runtime_id[] =
        "\x6b\xd5\xfb\x6c\x5b\xf4\xe7\x4a\x89\x87\xd9\x39\x12\xfd\x9d\xf9";
    REQUIRE(id && memcmp(id->bytes, runtime_id, sizeof id->bytes) == 0, INVALID_VALUE);
    return ANSWER(table, runtime_table);
}
