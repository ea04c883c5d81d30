// The lives of objects that take more than a rule to describe: contexts, captures and memory.
#pragma once
#include "worker/objects/registry.h"

void objects_start(void);

// The owner of what this thread creates. For a green context, that is its device's primary one.
struct handle objects_current_context(void);

// The handle, whether or not the context is active.
CUresult primary_context_find(CUcontext *context, CUdevice device);

// Its handle if it is active, or else null; and how often it has been retained.
CUcontext primary_context_if_active(CUdevice device);
unsigned primary_context_references(CUdevice device);

// No context ends between these, so a thread of the worker's own may use one.
void contexts_hold(void);
void contexts_release(void);

// Visits the live contexts on the devices that have a bit, until a visit returns an error.
CUresult contexts_visit(uint32_t devices, CUresult (*visit)(CUcontext, CUdevice, void *),
                        void *argument);

// It asks the driver only while some capture is open.
bool stream_is_capturing(CUstream stream);

// Each context of the first version has its own 32-bit addresses.
static inline struct handle memory_32(uint32_t address)
{
    return HANDLE(HANDLE_memory_32, hash_word(0, objects_current_context().value) << 32 | address);
}

// The rest are the hooks that objects.rules names.
struct objects_call {
    uint64_t moment;
};

static inline CUresult objects_begin(struct objects_call *call)
{
    call->moment = handles_moment();
    return CUDA_SUCCESS;
}

CUresult objects_retire(struct objects_call *call, CUresult result, struct handle handle);
CUresult objects_release(struct objects_call *call, CUresult result, struct handle handle);
CUresult objects_unmap(struct objects_call *call, CUresult result, CUdeviceptr start, size_t size);
CUresult objects_end_capture(struct objects_call *call, CUresult result, CUstream stream);

#define ANY_DEVICE (-1)
#define NO_DEVICE (-2)

// These go round a call that may end a context or unload code. It gives up `references` to the
// device's primary context.
CUresult objects_begin_ending(struct objects_call *call);
CUresult objects_end_ending(struct objects_call *call, CUresult result, CUdevice device,
                            unsigned references);

// The driver does not know of host memory that the client has mapped in a reservation.
CUresult objects_begin_unreserving(struct objects_call *call, CUdeviceptr start, size_t size);
CUresult objects_end_unreserving(struct objects_call *call, CUresult result, CUdeviceptr start,
                                 size_t size);

void objects_add(struct handle handle, enum route route);
void objects_add_context(CUcontext context, CUdevice device);
void objects_retain_primary(CUdevice device);
void objects_add_green(CUgreenCtx green, CUdevice device);
void objects_add_capture(CUstream stream);
void objects_add_memory(CUdeviceptr start, size_t size);
void objects_add_pooled(CUdeviceptr start, size_t size, CUstream stream);
void objects_add_reservation(CUdeviceptr start, size_t size);
void objects_add_mapping(CUdeviceptr start, size_t size, CUmemGenericAllocationHandle memory);
void objects_add_registration(void *start, size_t size);
void objects_add_export(CUdeviceptr address);
void objects_add_event(CUevent event, unsigned flags);
