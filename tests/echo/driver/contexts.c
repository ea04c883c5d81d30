// The little state that a worker relies on.
#include "driver/codecs.h"
#include "tables/export_tables.h"

#define PRIMARY_CONTEXTS 0x7000000000

_Thread_local CUcontext current_context;
_Thread_local CUstreamCaptureMode capture_mode;

CUresult cuCtxSetCurrent(CUcontext context)
{
    current_context = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    *context = current_context;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    CUstreamCaptureMode before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

static CUresult primary_context(CUcontext *context, CUdevice device)
{
    *context = (CUcontext)(PRIMARY_CONTEXTS + (uintptr_t)device * PAGE_BYTES);
    return CUDA_SUCCESS;
}

CUresult cuGetExportTable(const void **table, const CUuuid *id)
{
    static const void *runtime_table[] = {[RUNTIME_TABLE_PRIMARY_CONTEXT] = primary_context};
    if (memcmp(id, RUNTIME_TABLE_ID, sizeof *id) != 0)
        return CUDA_ERROR_INVALID_VALUE;
    *table = runtime_table;
    return CUDA_SUCCESS;
}

void see_context_parameters(const CUctxCreateParams *parameters)
{
    if (!parameters)
        return;
    NOTE(parameters->numExecAffinityParams);
    NOTE(parameters->cigParams);
    note_bytes("affinities", parameters->execAffinityParams,
               parameters->numExecAffinityParams * sizeof(CUexecAffinityParam));
}

// It knows one error, which is all that it takes to see whose words a program gets.
CUresult cuGetErrorString(CUresult code, const char **text)
{
    *text = "the echo driver's own words";
    return code == CUDA_ERROR_NOT_FOUND ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorName(CUresult code, const char **name)
{
    *name = "CUDA_ERROR_NOT_FOUND";
    return code == CUDA_ERROR_NOT_FOUND ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
