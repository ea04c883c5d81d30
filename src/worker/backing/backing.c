// What the layer must know of contexts and captures.
#include "worker/backing/backing.h"

#include "worker/backing/allocations.h"
#include "worker/backing/moves.h"
#include "worker/backing/shortage.h"
#include "worker/backing/waits.h"

static void note_end(const struct object *object)
{
    if (object->handle.kind == HANDLE_capture)
        captures_count(-1);
    if (object->handle.kind == HANDLE_CUcontext && object->is_live_context) {
        allocations_forget_context((CUcontext)object->handle.value);
        moves_forget_context((CUcontext)object->handle.value);
    }
}

void backing_start(void)
{
    objects_subscribe(note_end);
}

bool backing_retries(CUdevice device, unsigned attempt)
{
    return (device != CURRENT_DEVICE || !native_driver->cuCtxGetDevice(&device)) &&
           find_room(device, attempt);
}

CUresult backing_expect_context(struct backing_call *call, CUdevice device)
{
    (void)call;
    find_room_for_context(device);
    return CUDA_SUCCESS;
}

CUresult backing_expect_primary(struct backing_call *call, CUdevice device)
{
    return primary_context_if_active(device) ? CUDA_SUCCESS : backing_expect_context(call, device);
}

CUresult backing_expect_memory(uint64_t size)
{
    await_restores(size);
    return CUDA_SUCCESS;
}

void backing_add_device(CUdevice device)
{
    allocations_add_device(device);
}

void backing_add_peer(CUcontext owner)
{
    CUdevice user;
    const struct object *context = object_lock(HANDLE(HANDLE_CUcontext, owner));
    CUdevice device = context ? context->device : -1;
    objects_unlock();
    if (!native_driver->cuCtxGetDevice(&user))
        note_peer_user(user, device);
}

CUresult backing_expect_capture(struct backing_call *call)
{
    (void)call;
    captures_count(1);
    return CUDA_SUCCESS;
}

CUresult backing_settle_capture(struct backing_call *call, CUresult result)
{
    (void)call;
    captures_count(result ? -1 : 0);
    return result;
}
