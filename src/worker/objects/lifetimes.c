#include "worker/objects/lifetimes.h"

#include <pthread.h>
#include <stdlib.h>

#include "tables/export_tables.h"
#include "worker/core/address_space.h"
#include "worker/core/status.h"
#include "worker/objects/variables.h"

#define DEVICE_LIMIT 64

static struct primary {
    _Atomic(CUcontext) active;
    _Atomic unsigned references;
} primaries[DEVICE_LIMIT];

// Calls that may end a context share it.
static pthread_rwlock_t endings = PTHREAD_RWLOCK_INITIALIZER;

static void note_end(const struct object *object)
{
    enum handle_kind kind = object->handle.kind;
    if (kind == HANDLE_CUcontext || kind == HANDLE_CUmodule || kind == HANDLE_CUlibrary)
        variables_drop(object->handle.value);
    if (kind == HANDLE_CUgreenCtx)
        primaries[object->device].references--;
    context_endings += kind == HANDLE_CUcontext;
    if (object->is_live_context) // if the fault was another's, its next call says so again
        status->faulted = false;
}

void objects_start(void)
{
    objects_subscribe(note_end);
}

CUcontext primary_context_if_active(CUdevice device)
{
    return (unsigned)device < DEVICE_LIMIT ? primaries[device].active : NULL;
}

unsigned primary_context_references(CUdevice device)
{
    return primaries[device].references;
}

struct handle objects_current_context(void)
{
    CUcontext current = NULL;
    CUdevice device = -1;
    native_driver->cuCtxGetCurrent(&current);
    const struct object *context = object_lock(HANDLE(HANDLE_CUcontext, current));
    bool is_green = current && !(context && context->is_live_context);
    objects_unlock();
    if (is_green)
        native_driver->cuCtxGetDevice(&device);
    return HANDLE(HANDLE_CUcontext, is_green ? primary_context_if_active(device) : current);
}

CUresult primary_context_find(CUcontext *context, CUdevice device)
{
    CUresult (*const *table)(CUcontext *, CUdevice);
    CUresult result =
        native_driver->cuGetExportTable((const void **)&table, (const CUuuid *)RUNTIME_TABLE_ID);
    if (!result && !(result = table[RUNTIME_TABLE_PRIMARY_CONTEXT](context, device)))
        handle_record(HANDLE(HANDLE_CUcontext, *context), ROUTE_LASTING, NO_HANDLE);
    return result;
}

static void set_device(struct handle handle, CUdevice device)
{
    struct object *object = object_lock(handle);
    if (object) {
        object->device = device;
        object->is_live_context = handle.kind == HANDLE_CUcontext;
    }
    objects_unlock();
}

void objects_add_context(CUcontext context, CUdevice device)
{
    set_device(HANDLE(HANDLE_CUcontext, context), device);
}

void objects_retain_primary(CUdevice device)
{
    CUcontext context;
    if ((unsigned)device >= DEVICE_LIMIT)
        return;
    primaries[device].references++;
    if (primary_context_find(&context, device))
        return;
    primaries[device].active = context;
    objects_add_context(context, device);
}

// It retains the primary context. Its own CUcontext ends with it.
void objects_add_green(CUgreenCtx green, CUdevice device)
{
    objects_retain_primary(device);
    set_device(HANDLE(HANDLE_CUgreenCtx, green), (CUdevice)((unsigned)device % DEVICE_LIMIT));
    tracked_driver->cuCtxFromGreenCtx(&(CUcontext){0}, green);
}

void contexts_hold(void)
{
    pthread_rwlock_wrlock(&endings);
}

void contexts_release(void)
{
    pthread_rwlock_unlock(&endings);
}

CUresult contexts_visit(uint32_t devices, CUresult (*visit)(CUcontext, CUdevice, void *),
                        void *argument)
{
    uint64_t *contexts = objects_list(HANDLE_CUcontext);
    CUresult result = contexts ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
    for (size_t i = 0; !result && contexts[i]; i++) {
        const struct object *context = object_lock(HANDLE(HANDLE_CUcontext, contexts[i]));
        CUdevice device = context && context->is_live_context ? context->device : -1;
        objects_unlock();
        if (device >= 0 && devices >> device % 32 & 1)
            result = visit((CUcontext)contexts[i], device, argument);
    }
    free(contexts);
    return result;
}

CUresult objects_begin_ending(struct objects_call *call)
{
    pthread_rwlock_rdlock(&endings);
    variables_pause(1);
    return objects_begin(call);
}

// Only the driver knows whether that was the last use of a primary context.
CUresult objects_end_ending(struct objects_call *call, CUresult result, CUdevice device,
                            unsigned references)
{
    for (CUdevice each = 0; each < DEVICE_LIMIT; each++) {
        struct primary *primary = &primaries[each];
        unsigned flags;
        int active = 1;
        if (!result && each == device && primary->references)
            primary->references -= references;
        if (primary->active && (each == device || device == ANY_DEVICE))
            native_driver->cuDevicePrimaryCtxGetState(each, &flags, &active);
        if (!active)
            handle_empty(HANDLE(HANDLE_CUcontext, atomic_exchange(&primary->active, NULL)),
                         call->moment);
    }
    variables_pause(-1);
    pthread_rwlock_unlock(&endings);
    return result;
}

CUresult objects_retire(struct objects_call *call, CUresult result, struct handle handle)
{
    if (!result)
        handle_retire(handle, call->moment);
    return result;
}

CUresult objects_release(struct objects_call *call, CUresult result, struct handle handle)
{
    if (!result)
        handle_release(handle, call->moment);
    return result;
}

CUresult objects_unmap(struct objects_call *call, CUresult result, CUdeviceptr start, size_t size)
{
    if (!result)
        handles_retire_within((struct span){start, size}, call->moment);
    return result;
}

bool stream_is_capturing(CUstream stream)
{
    CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
    return object_counts[HANDLE_capture] && !native_driver->cuStreamIsCapturing(stream, &state) &&
           state;
}

static struct handle capture_of(CUstream stream)
{
    return HANDLE(HANDLE_capture,
                  !stream || stream == CU_STREAM_PER_THREAD ? pthread_self() : (uintptr_t)stream);
}

void objects_add_capture(CUstream stream)
{
    struct handle owner = HANDLE(HANDLE_CUstream, stream);
    handle_record(capture_of(stream), ROUTE_NEW,
                  capture_of(stream).value == owner.value ? owner : objects_current_context());
}

// Some of its errors end the capture and some do not.
CUresult objects_end_capture(struct objects_call *call, CUresult result, CUstream stream)
{
    if (!result || !stream_is_capturing(stream))
        handle_retire(capture_of(stream), call->moment);
    return result;
}

void objects_add(struct handle handle, enum route route)
{
    handle_record(handle, route, objects_current_context());
}

void objects_add_memory(CUdeviceptr start, size_t size)
{
    handle_record_memory(HANDLE_memory, (struct span){start, size}, objects_current_context());
}

// It outlives its context. What a capture allocates belongs to its graph, and may overlap.
void objects_add_pooled(CUdeviceptr start, size_t size, CUstream stream)
{
    if (!stream_is_capturing(stream))
        handle_record_memory(HANDLE_memory, (struct span){start, size}, NO_HANDLE);
}

// Once the driver has freed the addresses, another thread may be given them and reserve them anew.
static pthread_mutex_t reserving = PTHREAD_MUTEX_INITIALIZER;

void objects_add_reservation(CUdeviceptr start, size_t size)
{
    pthread_mutex_lock(&reserving);
    address_space_reserve((struct span){start, size});
    pthread_mutex_unlock(&reserving);
}

CUresult objects_begin_unreserving(struct objects_call *call, CUdeviceptr start, size_t size)
{
    (void)call;
    if (address_space_is_mapped_in_reservation((struct span){start, size}))
        return CUDA_ERROR_INVALID_VALUE;
    pthread_mutex_lock(&reserving);
    return CUDA_SUCCESS;
}

CUresult objects_end_unreserving(struct objects_call *call, CUresult result, CUdeviceptr start,
                                 size_t size)
{
    (void)call;
    if (!result)
        address_space_unreserve((struct span){start, size});
    pthread_mutex_unlock(&reserving);
    return result;
}

void objects_add_mapping(CUdeviceptr start, size_t size, CUmemGenericAllocationHandle memory)
{
    handle_record_memory(HANDLE_mapping, (struct span){start, size}, NO_HANDLE);
    object_hold(HANDLE(HANDLE_mapping, start), HANDLE(HANDLE_CUmemGenericAllocationHandle, memory));
}

void objects_add_registration(void *start, size_t size)
{
    objects_add(HANDLE(HANDLE_host_memory, start), ROUTE_NEW);
    struct object *object = object_lock(HANDLE(HANDLE_host_memory, start));
    if (object)
        object->size = size;
    objects_unlock();
}

void objects_add_export(CUdeviceptr address)
{
    struct handle memory = object_at((struct span){address, 1});
    handle_record(HANDLE(HANDLE_ipc_memory, memory.value ? memory.value : address), ROUTE_OWNED,
                  memory.value ? memory : objects_current_context());
}

void objects_add_event(CUevent event, unsigned flags)
{
    if (flags & CU_EVENT_INTERPROCESS)
        handle_record(HANDLE(HANDLE_ipc_event, event), ROUTE_NEW, HANDLE(HANDLE_CUevent, event));
}
