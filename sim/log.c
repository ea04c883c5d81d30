// The error log, of which only the callback is simulated.
#include "log.h"

#include <stdio.h>

static struct {
    CUlogsCallback function;
    void *data;
} watcher;

CUresult cuLogsRegisterCallback(CUlogsCallback function, void *data, CUlogsCallbackHandle *handle)
{
    ENTER(NEED_NOTHING);
    REQUIRE(function, INVALID_VALUE);
    REQUIRE(!watcher.function, NOT_SUPPORTED);
    watcher.function = function;
    watcher.data = data;
    if (handle)
        *handle = (CUlogsCallbackHandle)&watcher;
    return CUDA_SUCCESS;
}

CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle handle)
{
    ENTER(NEED_NOTHING);
    REQUIRE(handle == (CUlogsCallbackHandle)&watcher && watcher.function, INVALID_VALUE);
    watcher.function = NULL;
    return CUDA_SUCCESS;
}

CUresult log_failure(CUresult result, const char *name)
{
    char text[128];
    if (result && watcher.function)
        watcher.function(watcher.data, CU_LOG_LEVEL_ERROR, text,
                         (size_t)snprintf(text, sizeof text, "Returning %d from %s", result, name));
    return result;
}
