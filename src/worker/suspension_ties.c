#include "worker/suspension_ties.h"

#include <pthread.h>
#include <stdlib.h>

#include "worker/status.h"
#include "worker/suspension.h"
#include "worker/variables.h"

#define CREATED_CONTEXT OBSTACLE_NONE // the one kind of tie that hinders nothing

// A handle has as many ties as it takes calls to let go of it.
struct tie {
    struct tie *next;
    uint64_t handle;
    CUcontext context; // it ends with this one
};

static struct driver tables[2];
#define below (&tables[driver_is_per_thread])

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // guards the lists
static struct tie *ties[OBSTACLE_COUNT];
static _Atomic uint32_t kinds;   // a bit for each list that is not empty
static _Atomic uint32_t lasting; // a bit for each obstacle whose end cannot be known
static _Atomic unsigned references[SUSPENSION_GPU_LIMIT];
static atomic_bool has_had_green; // which holds a reference that nobody sees

static CUresult tie_for_good(CUresult result, enum obstacle kind)
{
    if (!result)
        lasting |= 1U << kind;
    return result;
}

static void tie_in(CUcontext context, enum obstacle kind, uint64_t handle)
{
    struct tie *tie = malloc(sizeof *tie);
    if (!tie) {
        tie_for_good(CUDA_SUCCESS, OBSTACLE_HOST_MEMORY);
        return;
    }
    pthread_mutex_lock(&lock);
    *tie = (struct tie){ties[kind], handle, context};
    ties[kind] = tie;
    kinds |= 1U << kind;
    pthread_mutex_unlock(&lock);
}

static void tie(enum obstacle kind, uint64_t handle)
{
    CUcontext context = NULL;
    below->cuCtxGetCurrent(&context);
    tie_in(context, kind, handle);
}

// Cuts the first with this handle, or else all of this context. Returns whether there was any.
static bool cut(enum obstacle kind, uint64_t handle, CUcontext context)
{
    if (!(atomic_load_explicit(&kinds, memory_order_relaxed) & 1U << kind))
        return false;
    bool found = false;
    pthread_mutex_lock(&lock);
    for (struct tie **link = &ties[kind]; *link && (context || !found);) {
        struct tie *at = *link;
        if (context ? at->context == context : at->handle == handle) {
            *link = at->next;
            free(at);
            found = true;
        } else {
            link = &at->next;
        }
    }
    if (!ties[kind])
        kinds &= ~(1U << kind);
    pthread_mutex_unlock(&lock);
    return found;
}

static bool has(enum obstacle kind, uint64_t handle)
{
    pthread_mutex_lock(&lock);
    const struct tie *at = ties[kind];
    while (at && at->handle != handle)
        at = at->next;
    pthread_mutex_unlock(&lock);
    return at;
}

static void cut_all_of(CUcontext context)
{
    for (int kind = 0; context && kind < OBSTACLE_COUNT; kind++)
        cut(kind, 0, context);
}

static bool is_active(CUdevice device)
{
    unsigned flags;
    int active = 0;
    return !below->cuDevicePrimaryCtxGetState(device, &flags, &active) && active;
}

static CUcontext primary_of(CUdevice device)
{
    CUcontext context = NULL;
    worker_cvPrimaryContext(&context, device);
    return context;
}

static CUresult retain_primary(CUcontext *context, CUdevice device)
{
    CUresult result = below->cuDevicePrimaryCtxRetain(context, device);
    if (!result && device < SUSPENSION_GPU_LIMIT)
        references[device]++;
    return result;
}

static CUresult note_let_go(CUresult result, CUdevice device, bool releases)
{
    if (!result && releases && device < SUSPENSION_GPU_LIMIT && references[device])
        references[device]--;
    if (!result && kinds && !is_active(device))
        cut_all_of(primary_of(device));
    return result;
}

static CUresult release_primary(CUdevice device)
{
    return note_let_go(below->cuDevicePrimaryCtxRelease(device), device, true);
}

static CUresult release_primary_v2(CUdevice device)
{
    return note_let_go(below->cuDevicePrimaryCtxRelease_v2(device), device, true);
}

static CUresult reset_primary(CUdevice device)
{
    return note_let_go(below->cuDevicePrimaryCtxReset(device), device, false);
}

static CUresult reset_primary_v2(CUdevice device)
{
    return note_let_go(below->cuDevicePrimaryCtxReset_v2(device), device, false);
}

static CUresult note_context(CUresult result, const CUcontext *context)
{
    if (!result)
        tie_in(*context, CREATED_CONTEXT, (uintptr_t)*context);
    return result;
}

static CUresult create_context(CUcontext *context, unsigned flags, CUdevice device)
{
    return note_context(below->cuCtxCreate(context, flags, device), context);
}

static CUresult create_context_v2(CUcontext *context, unsigned flags, CUdevice device)
{
    return note_context(below->cuCtxCreate_v2(context, flags, device), context);
}

static CUresult create_context_v3(CUcontext *context, CUexecAffinityParam *affinities, int count,
                                  unsigned flags, CUdevice device)
{
    return note_context(below->cuCtxCreate_v3(context, affinities, count, flags, device), context);
}

static CUresult create_context_v4(CUcontext *context, CUctxCreateParams *parameters, unsigned flags,
                                  CUdevice device)
{
    return note_context(below->cuCtxCreate_v4(context, parameters, flags, device), context);
}

static CUresult create_green(CUgreenCtx *green, CUdevResourceDesc resources, CUdevice device,
                             unsigned flags)
{
    has_had_green = true;
    return below->cuGreenCtxCreate(green, resources, device, flags);
}

static CUresult attach_context(CUcontext *context, unsigned flags)
{
    CUresult result = below->cuCtxAttach(context, flags);
    return !result && has(CREATED_CONTEXT, (uintptr_t)*context) ? note_context(result, context)
                                                                : result;
}

static CUresult detach_context(CUcontext context)
{
    CUresult result = below->cuCtxDetach(context);
    if (!result && cut(CREATED_CONTEXT, (uintptr_t)context, NULL) &&
        !has(CREATED_CONTEXT, (uintptr_t)context))
        cut_all_of(context);
    return result;
}

// Another thread may get the address for a new context at once, so the ties go first.
static CUresult destroy_context(CUcontext context)
{
    bool created = has(CREATED_CONTEXT, (uintptr_t)context);
    if (created)
        cut_all_of(context);
    CUresult result = below->cuCtxDestroy_v2(context);
    if (result && created)
        tie_for_good(CUDA_SUCCESS, OBSTACLE_FAULT);
    return result;
}

static CUresult export_memory(CUipcMemHandle *handle, CUdeviceptr address)
{
    CUresult result = below->cuIpcGetMemHandle(handle, address);
    CUdeviceptr base = address;
    size_t size;
    if (result)
        return result;
    below->cuMemGetAddressRange_v2(&base, &size, address);
    if (!has(OBSTACLE_IPC_MEMORY, base))
        tie(OBSTACLE_IPC_MEMORY, base);
    return result;
}

static CUresult note_opened(CUresult result, const CUdeviceptr *address)
{
    if (!result)
        tie(OBSTACLE_IPC_MEMORY, *address);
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
        cut(kind, handle, NULL);
    return result;
}

static CUresult close_memory(CUdeviceptr address)
{
    return note_freed(below->cuIpcCloseMemHandle(address), OBSTACLE_IPC_MEMORY, address);
}

// The tie goes first here too.
static CUresult free_memory(CUdeviceptr address)
{
    bool was_tied = cut(OBSTACLE_IPC_MEMORY, address, NULL);
    CUresult result = below->cuMemFree_v2(address);
    if (result && was_tied)
        tie(OBSTACLE_IPC_MEMORY, address);
    return result;
}

static CUresult create_event(CUevent *event, unsigned flags)
{
    CUresult result = below->cuEventCreate(event, flags);
    if (!result && flags & CU_EVENT_INTERPROCESS)
        tie(OBSTACLE_IPC_EVENT, (uintptr_t)*event);
    return result;
}

static CUresult open_event(CUevent *event, CUipcEventHandle handle)
{
    CUresult result = below->cuIpcOpenEventHandle(event, handle);
    if (!result)
        tie(OBSTACLE_IPC_EVENT, (uintptr_t)*event);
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
        cut(OBSTACLE_CAPTURE, name_of(stream), NULL);
    return result;
}

void suspension_track(void)
{
    for (int variant = 0; variant < 2; variant++) {
        struct driver *table = driver_table(variant);
        tables[variant] = *table;
        table->cuDevicePrimaryCtxRetain = retain_primary;
        table->cuDevicePrimaryCtxRelease = release_primary;
        table->cuDevicePrimaryCtxRelease_v2 = release_primary_v2;
        table->cuDevicePrimaryCtxReset = reset_primary;
        table->cuDevicePrimaryCtxReset_v2 = reset_primary_v2;
        table->cuCtxCreate = create_context;
        table->cuCtxCreate_v2 = create_context_v2;
        table->cuCtxCreate_v3 = create_context_v3;
        table->cuCtxCreate_v4 = create_context_v4;
        table->cuGreenCtxCreate = create_green;
        table->cuCtxAttach = attach_context;
        table->cuCtxDetach = detach_context;
        table->cuCtxDestroy_v2 = destroy_context;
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
}

const struct driver *ties_driver(void)
{
    return &tables[0];
}

enum obstacle ties_obstacle(void)
{
    uint32_t standing = (kinds | lasting) & ~(1U << CREATED_CONTEXT);
    if (status->faulted)
        return OBSTACLE_FAULT;
    if (standing)
        return __builtin_ctz(standing);
    return variables_exist() ? OBSTACLE_MANAGED : OBSTACLE_NONE;
}

CUcontext *ties_contexts(size_t *count)
{
    int devices = 0;
    below->cuDeviceGetCount(&devices);
    pthread_mutex_lock(&lock);
    size_t capacity = (size_t)devices + 1;
    for (const struct tie *at = ties[CREATED_CONTEXT]; at; at = at->next)
        capacity++;
    CUcontext *contexts = (CUcontext *)calloc(capacity, sizeof(CUcontext));
    *count = 0;
    for (const struct tie *at = ties[CREATED_CONTEXT]; contexts && at; at = at->next)
        contexts[(*count)++] = at->context;
    pthread_mutex_unlock(&lock);
    for (CUdevice device = 0; contexts && device < devices; device++)
        if (is_active(device))
            contexts[(*count)++] = primary_of(device);
    return contexts;
}

unsigned ties_primary_references(CUdevice device)
{
    return has_had_green ? 0 : references[device];
}
