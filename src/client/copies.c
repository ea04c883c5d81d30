// Linear copies. How one travels depends on the memory at each end.
#include "client/copies.h"

#include "client/address_space.h"
#include "client/call.h"
#include "client/mirrors.h"
#include "client/remote.h"
#include "client/remote_copies.h"
#include "client/staging.h"
#include "client/streams.h"
#include "wire/copy_pool.h"

// Up to here the bytes ride in the message, and the driver takes an upload without waiting.
#define SMALL_COPY_BYTES (64 * KIB)

enum reach {
    REACH_DIRECT, // the worker has it at the same address, or will refuse it
    REACH_PAGEABLE,
    REACH_REGISTERED, // through a shadow
};

struct end {
    enum reach reach;
    bool on_host; // the CPU can use the whole range
    bool usable;  // it is device memory that the current context can use
    int64_t to_worker;
};

bool is_pageable(uint64_t address)
{
    struct allocation found;
    return address && !address_is_workers(address) && !allocation_describe(address, &found);
}

bool is_programs_own(uint64_t address)
{
    struct allocation found;
    return address && !address_is_workers(address) &&
           (connection.remote || !allocation_describe(address, &found) ||
            found.kind == KIND_REGISTERED);
}

// Needs the state lock. `may_be_host` is false where the call takes only a device pointer.
static struct end examine(uint64_t address, uint64_t size, bool may_be_host)
{
    if (is_plain_memory(address, size))
        return (struct end){.usable = true};
    const struct allocation *found = allocation_find(address);
    if (!found) {
        bool pageable = may_be_host && address && !address_is_workers(address);
        return (struct end){.reach = pageable ? REACH_PAGEABLE : REACH_DIRECT, .on_host = pageable};
    }
    if (!kind_is_host(found->kind))
        return (struct end){.usable = usable_kind(address, size)};
    bool whole = size <= found->span.size - (address - found->span.start);
    return (struct end){.reach = whole && found->kind == KIND_REGISTERED ? REACH_REGISTERED
                                                                         : REACH_DIRECT,
                        .on_host = whole,
                        .to_worker = (int64_t)(found->device_start - found->span.start)};
}

bool can_defer_copy(const struct linear_copy *copy, const void *upload, const void *download)
{
    if (download || copy->kind > COPY_DEVICE_TO_DEVICE || (upload && copy->size > SMALL_COPY_BYTES))
        return false;
    state_lock();
    enum memory_kind to = usable_kind(copy->to, copy->size);
    enum memory_kind from = upload ? KIND_PINNED : usable_kind(copy->from, copy->size);
    state_unlock();
    if (!to || !from || (kind_is_host(to) && kind_is_host(from)))
        return false;
    enum copy_kind natural = kind_is_host(to)     ? COPY_DEVICE_TO_HOST
                             : kind_is_host(from) ? COPY_HOST_TO_DEVICE
                                                  : COPY_DEVICE_TO_DEVICE;
    return (copy->kind == COPY_ANY || copy->kind == natural) &&
           (copy->async || natural == COPY_DEVICE_TO_DEVICE);
}

// A download leaves its stream idle, which saves the synchronization that usually follows.
static CUresult carry_download(struct linear_copy copy, CUstream stream)
{
    copy.then_synchronize = copy.async && !open_captures;
    state_lock();
    uint64_t work = clocks.work;
    state_unlock();
    CUresult result = rpc_cvCopy(copy, stream, NULL, (void *)copy.to);
    if (!result && copy.then_synchronize) {
        state_lock();
        stream_note_idle(stream, work + 2); // the copy itself moved the clock going and coming
        state_unlock();
    }
    return result;
}

static CUresult carry_upload(struct linear_copy copy, CUstream stream)
{
    state_lock();
    uint64_t work = clocks.work;
    bool needs_no_wait = upload_needs_no_wait(stream, (struct span){copy.to, copy.size});
    state_unlock();
    CUresult result = rpc_cvCopy(copy, stream, (void *)copy.from, NULL);
    if (!result && needs_no_wait) {
        state_lock();
        stream_note_upload(stream, work);
        state_unlock();
    }
    return result;
}

static CUresult carry_in_messages(struct linear_copy copy, CUstream stream, bool uploads)
{
    CUresult result = CUDA_SUCCESS;
    for (uint64_t left = copy.size; !result && left; left -= copy.size) {
        copy.size = smaller(left, CARRIED_BYTES_LIMIT);
        result = uploads ? carry_upload(copy, stream) : carry_download(copy, stream);
        copy.to += copy.size;
        copy.from += copy.size;
    }
    return result;
}

static bool stream_is_current(CUstream stream)
{
    state_lock();
    const struct stream *found = stream_find(stream);
    bool current = found && found->context == this_thread.context;
    state_unlock();
    return current;
}

static CUresult copy_pageable(struct linear_copy copy, CUstream stream, bool uploads,
                              bool device_is_usable)
{
    // Staging waits on events, which another thread's capture may forbid.
    if (copy.size > SMALL_COPY_BYTES && device_is_usable && !open_captures &&
        stream_is_current(stream)) {
        CUresult result = uploads ? stage_upload(copy, stream) : stage_download(copy, stream);
        if (result != CUDA_ERROR_OUT_OF_MEMORY)
            return result;
    }
    return carry_in_messages(copy, stream, uploads);
}

// As natively, this is synchronous whichever call asked for it.
static CUresult copy_on_host(const struct linear_copy *copy, CUstream stream)
{
    CUresult result = client_cuStreamSynchronize(stream);
    if (!result && copy->to - copy->from >= copy->size && copy->from - copy->to >= copy->size)
        pool_copy((void *)copy->to, (void *)copy->from, copy->size);
    else if (!result)
        memmove((void *)copy->to, (void *)copy->from, copy->size);
    return result;
}

static CUresult copy_direct(struct linear_copy copy, CUstream stream, struct end to,
                            struct end from)
{
    copy.to += to.to_worker;
    copy.from += from.to_worker;
    if (!connection.remote || !(to.on_host || from.on_host))
        return rpc_cvCopy(copy, stream, NULL, NULL);
    if (!stream_is_capturing(stream))
        return copy_remote(copy, stream, from.on_host ? PROGRAMS_SOURCE : NO_HOST_SOURCE,
                           to.on_host);
    if (to.on_host)
        remote_expose((struct span){copy.to, copy.size});
    if (from.on_host)
        remote_expose((struct span){copy.from, copy.size});
    return rpc_cvCopy(copy, stream, NULL, NULL);
}

// The bytes of a hidden range move between it and its shadow in stream order.
static CUresult copy_hidden(struct linear_copy copy, CUstream stream, struct end to,
                            struct end from)
{
    bool uploads = from.reach == REACH_REGISTERED;
    struct span bytes = {uploads ? copy.from : copy.to, copy.size};
    CUresult result = CUDA_SUCCESS;
    if (!copy.async) {
        if (copy.kind == COPY_DEVICE_TO_DEVICE || copy.kind == COPY_PEER)
            copy.kind = COPY_ANY; // those two take no pageable memory
        result = client_cuStreamSynchronize(stream);
        return result ? result : copy_pageable(copy, stream, uploads, to.usable || from.usable);
    }
    if (uploads)
        result = mirror_transfer_in_stream(bytes, false, stream);
    if (!result)
        result = copy_direct(copy, stream, to, from);
    return result || uploads ? result : mirror_transfer_in_stream(bytes, true, stream);
}

static CUresult copy_into_graph(struct linear_copy copy, CUstream stream, struct end to,
                                struct end from)
{
    CUresult result = to.reach ? mirrors_lend((struct span){copy.to, copy.size}) : CUDA_SUCCESS;
    if (!result && from.reach)
        result = mirrors_lend((struct span){copy.from, copy.size});
    return result ? result : copy_direct(copy, stream, to, from);
}

static CUresult copy_linear(struct linear_copy copy, CUstream stream)
{
    if (!connection_started() || !copy.size)
        return rpc_cvCopy(copy, stream, NULL, NULL);
    bool any = copy.kind == COPY_ANY;
    bool to_array = copy.kind == COPY_HOST_TO_ARRAY;
    bool from_array = copy.kind == COPY_ARRAY_TO_HOST;
    state_lock();
    struct end to = examine(to_array ? 0 : copy.to, copy.size,
                            any || from_array || copy.kind == COPY_DEVICE_TO_HOST);
    struct end from = examine(from_array ? 0 : copy.from, copy.size,
                              any || to_array || copy.kind == COPY_HOST_TO_DEVICE);
    state_unlock();
    if (!to.reach && !from.reach)
        return copy_direct(copy, stream, to, from);
    if (stream_is_capturing(stream))
        return copy_into_graph(copy, stream, to, from);
    if (to.on_host && from.on_host)
        return copy_on_host(&copy, stream);
    if (to.reach == REACH_PAGEABLE || from.reach == REACH_PAGEABLE)
        return copy_pageable(copy, stream, from.reach == REACH_PAGEABLE, to.usable || from.usable);
    return mirror_is_hidden(to.reach ? copy.to : copy.from) ? copy_hidden(copy, stream, to, from)
                                                            : copy_direct(copy, stream, to, from);
}

static CUresult copy_now(enum copy_kind kind, uint64_t to, uint64_t from, size_t size)
{
    return copy_linear((struct linear_copy){.kind = kind, .to = to, .from = from, .size = size},
                       NULL);
}

static CUresult copy_later(enum copy_kind kind, uint64_t to, uint64_t from, size_t size,
                           CUstream stream)
{
    return copy_linear(
        (struct linear_copy){.kind = kind, .async = true, .to = to, .from = from, .size = size},
        stream);
}

CUresult client_cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size)
{
    return copy_now(COPY_ANY, to, from, size);
}

CUresult client_cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
    return copy_later(COPY_ANY, to, from, size, stream);
}

CUresult client_cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t size)
{
    return copy_now(COPY_HOST_TO_DEVICE, to, (uintptr_t)from, size);
}

CUresult client_cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size, CUstream stream)
{
    return copy_later(COPY_HOST_TO_DEVICE, to, (uintptr_t)from, size, stream);
}

CUresult client_cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t size)
{
    return copy_now(COPY_DEVICE_TO_HOST, (uintptr_t)to, from, size);
}

CUresult client_cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream stream)
{
    return copy_later(COPY_DEVICE_TO_HOST, (uintptr_t)to, from, size, stream);
}

CUresult client_cuMemcpyDtoD_v2(CUdeviceptr to, CUdeviceptr from, size_t size)
{
    return copy_now(COPY_DEVICE_TO_DEVICE, to, from, size);
}

CUresult client_cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
    return copy_later(COPY_DEVICE_TO_DEVICE, to, from, size, stream);
}

// An owner is a context or an array.
static CUresult copy_owned(enum copy_kind kind, bool async, uint64_t to, const void *to_owner,
                           uint64_t from, const void *from_owner, size_t size, CUstream stream)
{
    return copy_linear((struct linear_copy){kind, async, false, to, from, size, (uintptr_t)to_owner,
                                            (uintptr_t)from_owner},
                       stream);
}

CUresult client_cuMemcpyPeer(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                             CUcontext from_context, size_t size)
{
    return copy_owned(COPY_PEER, false, to, to_context, from, from_context, size, NULL);
}

CUresult client_cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                                  CUcontext from_context, size_t size, CUstream stream)
{
    return copy_owned(COPY_PEER, true, to, to_context, from, from_context, size, stream);
}

CUresult client_cuMemcpyHtoA_v2(CUarray to, size_t offset, const void *from, size_t size)
{
    return copy_owned(COPY_HOST_TO_ARRAY, false, offset, to, (uintptr_t)from, NULL, size, NULL);
}

CUresult client_cuMemcpyHtoAAsync_v2(CUarray to, size_t offset, const void *from, size_t size,
                                     CUstream stream)
{
    return copy_owned(COPY_HOST_TO_ARRAY, true, offset, to, (uintptr_t)from, NULL, size, stream);
}

CUresult client_cuMemcpyAtoH_v2(void *to, CUarray from, size_t offset, size_t size)
{
    return copy_owned(COPY_ARRAY_TO_HOST, false, (uintptr_t)to, NULL, offset, from, size, NULL);
}

CUresult client_cuMemcpyAtoHAsync_v2(void *to, CUarray from, size_t offset, size_t size,
                                     CUstream stream)
{
    return copy_owned(COPY_ARRAY_TO_HOST, true, (uintptr_t)to, NULL, offset, from, size, stream);
}
