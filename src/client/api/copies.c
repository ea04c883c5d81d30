// Linear copies. How one travels depends on the memory at each end.
#include "client/api/copies.h"

#include "client/hostmem/loans.h"
#include "client/hostmem/remote.h"
#include "client/hostmem/remote_copies.h"
#include "client/hostmem/staging.h"
#include "client/hostmem/weights.h"
#include "client/rpc/waits.h"
#include "client/state/address_space.h"
#include "client/state/streams.h"
#include "os/copy_pool.h"

#define BOUNCE_BYTES (64 * MIB)

struct end {
    bool is_pageable;
    bool on_host;   // the CPU can use the whole range
    bool usable;    // it is device memory that the current context can use
    uint64_t shift; // to the address that the worker has registered
    uint64_t room;  // if it runs past the end of a mapping of host memory, the bytes up to there
};

bool is_pageable(uint64_t address)
{
    struct allocation found;
    return address && !address_is_workers(address) && !allocation_describe(address, &found);
}

// Needs the state lock. `may_be_host` is false where the call takes only a device pointer.
static struct end examine(uint64_t address, uint64_t size, bool may_be_host)
{
    if (is_plain_memory(address, size))
        return (struct end){.usable = true};
    const struct allocation *found = allocation_find(address);
    if (!found) {
        bool pageable = may_be_host && address && !address_is_workers(address);
        return (struct end){.is_pageable = pageable, .on_host = pageable};
    }
    if (!kind_is_host(found->kind))
        return (struct end){.usable = usable_kind(address, size)};
    uint64_t room = span_end(found->span) - address;
    return (struct end){.on_host = size <= room,
                        .shift = found->copy_start - found->span.start,
                        .room = size > room && found->reservation ? room : 0};
}

// A download leaves its stream idle, which saves the synchronization that usually follows.
static CUresult carry_download(struct linear_copy copy, CUstream handle)
{
    copy.then_synchronize = copy.async && stream_is_clear_of_captures(handle);
    state_lock();
    moment before = progress_now();
    state_unlock();
    CUresult result = rpc_cvCopy(copy, handle, NULL, (void *)copy.to);
    state_lock();
    struct stream *stream = result || !copy.then_synchronize ? NULL : stream_find(handle);
    if (stream)
        progress_note_copy_and_wait(stream, before);
    state_unlock();
    return result;
}

// With a local worker, any memory but the plain kind may have been shared by descriptor.
static CUresult carry_upload(struct linear_copy copy, CUstream handle)
{
    state_lock();
    moment before = progress_now();
    struct stream *stream = stream_find(handle);
    bool is_unseen = stream && stream_starts_at_once(stream) &&
                     (connection.remote || is_plain_memory(copy.to, copy.size));
    state_unlock();
    CUresult result = rpc_cvCopy(copy, handle, (void *)copy.from, NULL);
    if (!result && is_unseen) {
        state_lock();
        progress_note_small_upload(stream, before);
        state_unlock();
    }
    return result;
}

static CUresult carry_in_messages(struct linear_copy copy, CUstream stream, bool uploads)
{
    CUresult result = CUDA_SUCCESS;
    for (uint64_t left = copy.size; !result && left; left -= copy.size) {
        copy.size = min_u64(left, CARRIED_BYTES_LIMIT);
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
    if (this_thread.correlation)
        this_thread.correlation |= CORRELATION_PAGEABLE;
    if (copy.size > SMALL_COPY_BYTES && device_is_usable && stream_is_current(stream) &&
        stream_is_clear_of_captures(stream)) {
        CUresult result = uploads ? weights_upload(copy, stream) : stage_download(copy, stream);
        if (result != CUDA_ERROR_OUT_OF_MEMORY)
            return result;
    }
    return carry_in_messages(copy, stream, uploads);
}

// As natively, this is synchronous whichever call asked for it.
static CUresult copy_on_host(const struct linear_copy *copy, CUstream stream)
{
    uint8_t mode = capture_mode_relax();
    CUresult result = stream_await(stream, NEWS_OF_WAIT);
    this_thread.capture_mode = mode;
    if (!result && copy->to - copy->from >= copy->size && copy->from - copy->to >= copy->size)
        pool_copy((void *)copy->to, (void *)copy->from, copy->size);
    else if (!result)
        memmove((void *)copy->to, (void *)copy->from, copy->size);
    return result;
}

// A graph runs at any time, so it uses host memory as a kernel does.
static CUresult prepare_for_graph(struct loan **loans, uint64_t address, size_t size,
                                  struct end end, uint64_t *shift)
{
    struct allocation found;
    if (end.on_host && allocation_describe(address, &found)) {
        remote_expose_allocation(&found);
        *shift = found.device_start - found.span.start;
    }
    return end.is_pageable ? loans_add(loans, (struct span){address, size}) : CUDA_SUCCESS;
}

static CUresult copy_into_graph(struct linear_copy copy, CUstream stream, struct end to,
                                struct end from)
{
    struct loan *loans = NULL;
    CUresult result = prepare_for_graph(&loans, copy.to, copy.size, to, &copy.to_shift);
    if (!result)
        result = prepare_for_graph(&loans, copy.from, copy.size, from, &copy.from_shift);
    if (!result)
        result = rpc_cvCopy(copy, stream, NULL, NULL);
    loans_end(&loans);
    return result;
}

bool copy_needs_bounce(uint64_t to, uint64_t from, size_t size, CUstream stream)
{
    struct allocation target, source;
    allocation_describe(to, &target);
    allocation_describe(from, &source);
    return kind_is_host(target.kind) &&
           (kind_is_host(source.kind) || (size <= SMALL_COPY_BYTES && is_pageable(from))) &&
           (target.kind == KIND_MANAGED || source.kind == KIND_MANAGED) &&
           stream_is_current(stream) && !stream_is_capturing(stream);
}

CUdeviceptr bounce_begin(size_t size, CUstream stream)
{
    CUdeviceptr buffer;
    uint8_t mode = capture_mode_relax();
    CUresult result = client_cuMemAllocAsync(&buffer, size, stream);
    this_thread.capture_mode = mode;
    return result ? 0 : buffer;
}

CUresult bounce_end(CUdeviceptr buffer, CUstream stream, CUresult result)
{
    uint8_t mode = capture_mode_relax();
    client_cuMemFreeAsync(buffer, stream);
    this_thread.capture_mode = mode;
    return result;
}

// Its turn has come, so its source can be read now. Then a wait for it needs no round trip either.
static bool may_ride_in_message(const struct linear_copy *copy, CUstream handle)
{
    if (!connection.remote || !copy->async || copy->size > SMALL_COPY_BYTES ||
        (copy->kind != COPY_ANY && copy->kind != COPY_HOST_TO_DEVICE) || !may_shortcut())
        return false;
    state_lock();
    const struct stream *stream = stream_find(handle);
    bool is_due = stream && stream->context == this_thread.context && stream_starts_at_once(stream);
    state_unlock();
    return is_due && stream_is_clear_of_captures(handle);
}

// One end at most is host memory.
static CUresult copy_with_device(struct linear_copy copy, CUstream stream, struct end to,
                                 struct end from)
{
    if (to.is_pageable || from.is_pageable)
        return copy_pageable(copy, stream, from.is_pageable, to.usable || from.usable);
    if (from.on_host && to.usable && may_ride_in_message(&copy, stream))
        return carry_upload(copy, stream);
    copy.to_shift = to.shift;
    copy.from_shift = from.shift;
    return connection.remote && (to.on_host || from.on_host)
               ? copy_remote(copy, stream, from.on_host ? PROGRAMS_SOURCE : NO_HOST_SOURCE,
                             to.on_host)
               : rpc_cvCopy(copy, stream, NULL, NULL);
}

static CUresult copy_between_hosts(struct linear_copy copy, CUstream stream, struct end to,
                                   struct end from)
{
    CUdeviceptr buffer = copy.async && copy_needs_bounce(copy.to, copy.from, copy.size, stream)
                             ? bounce_begin(min_u64(copy.size, BOUNCE_BYTES), stream)
                             : 0;
    if (!buffer)
        return copy_on_host(&copy, stream);
    CUresult result = CUDA_SUCCESS;
    for (size_t at = 0; !result && at < copy.size; at += BOUNCE_BYTES) {
        struct linear_copy part = {COPY_ANY, true, .to = buffer, .from = copy.from + at,
                                   .size = min_u64(copy.size - at, BOUNCE_BYTES)};
        result = copy_with_device(part, stream, (struct end){0}, from);
        part.to = copy.to + at;
        part.from = buffer;
        if (!result)
            result = copy_with_device(part, stream, to, (struct end){0});
    }
    return bounce_end(buffer, stream, result);
}

// Neighbouring mappings of host memory are pinned apart, so it may shorten the copy to one of them.
static CUresult copy_front(struct linear_copy *front, CUstream stream)
{
    struct linear_copy copy = *front;
    bool any = copy.kind == COPY_ANY;
    bool to_array = copy.kind == COPY_HOST_TO_ARRAY;
    bool from_array = copy.kind == COPY_ARRAY_TO_HOST;
    state_lock();
    struct end to = examine(to_array ? 0 : copy.to, copy.size,
                            any || from_array || copy.kind == COPY_DEVICE_TO_HOST);
    struct end from = examine(from_array ? 0 : copy.from, copy.size,
                              any || to_array || copy.kind == COPY_HOST_TO_DEVICE);
    state_unlock();
    if (to.room || from.room) {
        front->size = to.room ?: from.room;
        return copy_front(front, stream);
    }
    if ((to.on_host || from.on_host) && stream_is_capturing(stream))
        return copy_into_graph(copy, stream, to, from);
    return to.on_host && from.on_host ? copy_between_hosts(copy, stream, to, from)
                                      : copy_with_device(copy, stream, to, from);
}

CUresult copy_linear(struct linear_copy copy, CUstream stream)
{
    if (!connection_started() || !copy.size)
        return rpc_cvCopy(copy, stream, NULL, NULL);
    CUresult result = CUDA_SUCCESS;
    for (uint64_t left = copy.size; !result && left; copy.size = left -= copy.size) {
        result = copy_front(&copy, stream);
        copy.to += copy.size;
        copy.from += copy.size;
    }
    return result;
}

CUresult note_peer_copy(CUresult result)
{
    state_lock();
    progress_add_work(NULL, false);
    state_unlock();
    return result;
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
                                            (uintptr_t)from_owner, 0, 0},
                       stream);
}

CUresult client_cuMemcpyPeer(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                             CUcontext from_context, size_t size)
{
    return note_peer_copy(
        copy_owned(COPY_PEER, false, to, to_context, from, from_context, size, NULL));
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
