// Notes the calls that begin or end an obstacle to suspension.
#include "worker/suspension_ties.h"

static const struct driver *tables;
#define below (&tables[driver_is_per_thread])

static CUresult export_memory(CUipcMemHandle *handle, CUdeviceptr address)
{
    CUresult result = below->cuIpcGetMemHandle(handle, address);
    CUdeviceptr base = address;
    size_t size;
    if (result)
        return result;
    below->cuMemGetAddressRange_v2(&base, &size, address);
    if (!tie_exists(OBSTACLE_IPC_MEMORY, base))
        tie_here(OBSTACLE_IPC_MEMORY, base);
    return result;
}

static CUresult note_opened(CUresult result, const CUdeviceptr *address)
{
    if (!result && address)
        tie_here(OBSTACLE_IPC_MEMORY, *address);
    return result;
}

static CUresult open_memory(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags)
{
    return note_opened(below->cuIpcOpenMemHandle(address, handle, flags), address);
}

static CUresult open_memory_v2(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags)
{
    return note_opened(below->cuIpcOpenMemHandle_v2(address, handle, flags), address);
}

static CUresult note_freed(CUresult result, enum obstacle kind, uint64_t handle)
{
    if (!result)
        tie_cut(kind, handle);
    return result;
}

static CUresult close_memory(CUdeviceptr address)
{
    return note_freed(below->cuIpcCloseMemHandle(address), OBSTACLE_IPC_MEMORY, address);
}

// Another thread may get the address and export it at once, so the tie goes first.
static CUresult free_memory(CUdeviceptr address)
{
    bool was_tied = tie_cut(OBSTACLE_IPC_MEMORY, address);
    CUresult result = below->cuMemFree_v2(address);
    if (result && was_tied)
        tie_here(OBSTACLE_IPC_MEMORY, address);
    return result;
}

static CUresult create_event(CUevent *event, unsigned flags)
{
    CUresult result = below->cuEventCreate(event, flags);
    if (!result && event && flags & CU_EVENT_INTERPROCESS)
        tie_here(OBSTACLE_IPC_EVENT, (uintptr_t)*event);
    return result;
}

static CUresult open_event(CUevent *event, CUipcEventHandle handle)
{
    CUresult result = below->cuIpcOpenEventHandle(event, handle);
    if (!result && event)
        tie_here(OBSTACLE_IPC_EVENT, (uintptr_t)*event);
    return result;
}

static CUresult destroy_event(CUevent event)
{
    return note_freed(below->cuEventDestroy_v2(event), OBSTACLE_IPC_EVENT, (uintptr_t)event);
}

// A shareable handle is a file, which can outlive all that the worker sees.
static CUresult export_handle(void *file, CUmemGenericAllocationHandle handle,
                              CUmemAllocationHandleType type, unsigned long long flags)
{
    return tie_for_good(below->cuMemExportToShareableHandle(file, handle, type, flags),
                        OBSTACLE_SHARED_HANDLE);
}

static CUresult import_handle(CUmemGenericAllocationHandle *handle, void *file,
                              CUmemAllocationHandleType type)
{
    return tie_for_good(below->cuMemImportFromShareableHandle(handle, file, type),
                        OBSTACLE_SHARED_HANDLE);
}

static CUresult export_pool(void *file, CUmemoryPool pool, CUmemAllocationHandleType type,
                            unsigned long long flags)
{
    return tie_for_good(below->cuMemPoolExportToShareableHandle(file, pool, type, flags),
                        OBSTACLE_SHARED_POOL);
}

static CUresult import_pool(CUmemoryPool *pool, void *file, CUmemAllocationHandleType type,
                            unsigned long long flags)
{
    return tie_for_good(below->cuMemPoolImportFromShareableHandle(pool, file, type, flags),
                        OBSTACLE_SHARED_POOL);
}

static CUresult export_pool_pointer(CUmemPoolPtrExportData *data, CUdeviceptr address)
{
    return tie_for_good(below->cuMemPoolExportPointer(data, address), OBSTACLE_SHARED_POOL);
}

static CUresult create_multicast(CUmemGenericAllocationHandle *handle,
                                 const CUmulticastObjectProp *properties)
{
    return tie_for_good(below->cuMulticastCreate(handle, properties), OBSTACLE_MULTICAST);
}

// A per-thread stream has two names.
static uint64_t name_of(CUstream stream)
{
    return (uintptr_t)(stream ? stream : CU_STREAM_PER_THREAD);
}

static CUcontext context_of(CUstream stream)
{
    CUcontext context = NULL;
    below->cuStreamGetCtx(stream, &context);
    return context;
}

static CUresult note_capture(CUresult result, CUcontext context, CUstream stream)
{
    if (!result)
        tie_in(context, OBSTACLE_CAPTURE, name_of(stream));
    return result;
}

static CUresult begin_capture(CUstream stream)
{
    CUcontext context = context_of(stream);
    return note_capture(below->cuStreamBeginCapture(stream), context, stream);
}

static CUresult begin_capture_v2(CUstream stream, CUstreamCaptureMode mode)
{
    CUcontext context = context_of(stream);
    return note_capture(below->cuStreamBeginCapture_v2(stream, mode), context, stream);
}

static CUresult begin_capture_to_graph(CUstream stream, CUgraph graph, const CUgraphNode *nodes,
                                       const CUgraphEdgeData *edges, size_t count,
                                       CUstreamCaptureMode mode)
{
    CUcontext context = context_of(stream);
    return note_capture(
        below->cuStreamBeginCaptureToGraph(stream, graph, nodes, edges, count, mode), context,
        stream);
}

static bool is_capturing(CUstream stream)
{
    CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
    return !below->cuStreamIsCapturing(stream, &state) && state != CU_STREAM_CAPTURE_STATUS_NONE;
}

// Some of its errors end the capture and some do not.
static CUresult end_capture(CUstream stream, CUgraph *graph)
{
    bool was_open = is_capturing(stream);
    CUresult result = below->cuStreamEndCapture(stream, graph);
    if (was_open && !is_capturing(stream))
        tie_cut(OBSTACLE_CAPTURE, name_of(stream));
    return result;
}

void obstacles_track(struct driver *table, const struct driver beneath[2])
{
    tables = beneath;
    table->cuIpcGetMemHandle = export_memory;
    table->cuIpcOpenMemHandle = open_memory;
    table->cuIpcOpenMemHandle_v2 = open_memory_v2;
    table->cuIpcCloseMemHandle = close_memory;
    table->cuMemFree_v2 = free_memory;
    table->cuEventCreate = create_event;
    table->cuIpcOpenEventHandle = open_event;
    table->cuEventDestroy_v2 = destroy_event;
    table->cuMemExportToShareableHandle = export_handle;
    table->cuMemImportFromShareableHandle = import_handle;
    table->cuMemPoolExportToShareableHandle = export_pool;
    table->cuMemPoolImportFromShareableHandle = import_pool;
    table->cuMemPoolExportPointer = export_pool_pointer;
    table->cuMulticastCreate = create_multicast;
    table->cuStreamBeginCapture = begin_capture;
    table->cuStreamBeginCapture_v2 = begin_capture_v2;
    table->cuStreamBeginCaptureToGraph = begin_capture_to_graph;
    table->cuStreamEndCapture = end_capture;
}
