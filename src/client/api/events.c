#include "client/rpc/events.h"

#include "client/hostmem/fences.h"
#include "client/rpc/call.h"
#include "client/rpc/waits.h"
#include "client/state/allocations.h"

CUresult client_cuEventCreate(CUevent *handle, unsigned flags)
{
    return event_create(handle, flags);
}

CUresult client_cuEventDestroy_v2(CUevent handle)
{
    return event_destroy(handle);
}

CUresult client_cuEventRecord(CUevent handle, CUstream stream)
{
    return event_record(handle, stream);
}

CUresult client_cuEventRecordWithFlags(CUevent handle, CUstream stream, unsigned flags)
{
    return flags || !connection.remote ? rpc_cuEventRecordWithFlags(handle, stream, flags)
                                       : event_record(handle, stream);
}

CUresult client_cuEventSynchronize(CUevent handle)
{
    return event_await(handle, NEWS_OF_WAIT);
}

CUresult client_cuEventQuery(CUevent handle)
{
    return event_await(handle, NEWS_OF_QUERY);
}

CUresult client_cuIpcGetEventHandle(CUipcEventHandle *shared, CUevent handle)
{
    shares_with_other_processes = true;
    return rpc_cuIpcGetEventHandle(shared, handle);
}

CUresult client_cuIpcOpenEventHandle(CUevent *handle, CUipcEventHandle shared)
{
    shares_with_other_processes = true;
    return rpc_cuIpcOpenEventHandle(handle, shared);
}
