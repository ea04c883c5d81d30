#include "client/state/allocations.h"

#include <stdlib.h>

#include "base/range_index.h"
#include "base/spans.h"

static struct range_index allocations;
struct span host_allocations_hull;
atomic_bool graphs_allocate;
atomic_bool shares_with_other_processes;

struct allocation *allocation_find(uint64_t address)
{
    assert(this_thread.holds_state_lock);
    return (struct allocation *)range_index_find(&allocations, address);
}

// Plain memory is tagged with its context's number.
bool is_plain_memory(uint64_t start, uint64_t size)
{
    const struct context *context = this_thread.context;
    return context && size && range_index_tag(&allocations, start, size) == context->number;
}

void allocation_set_synchronous(struct allocation *allocation, bool synchronous)
{
    bool plain = allocation->kind == KIND_DEVICE && allocation->context && !allocation->imported;
    allocation->synchronous = synchronous;
    range_index_set_tag(&allocations, &allocation->span,
                        plain && !synchronous ? allocation->context->number : 0);
}

struct allocation *allocation_first(uint64_t start, uint64_t end)
{
    assert(this_thread.holds_state_lock);
    return (struct allocation *)range_index_first(&allocations, start, end);
}

void allocation_drop(struct allocation *allocation)
{
    range_index_remove(&allocations, &allocation->span);
    free(allocation->advice);
    free(allocation->answers);
    free(allocation);
}

static uint64_t end_of(const struct allocation *allocation)
{
    return allocation->span.start + allocation->span.size;
}

void device_allocations_drop_all(const struct context *context)
{
    uint64_t from = 0;
    for (struct allocation *at; (at = allocation_first(from, UINT64_MAX));) {
        from = end_of(at);
        if (at->context == context && !kind_is_host(at->kind))
            allocation_drop(at);
    }
}

bool allocation_take(const struct allocation *copy)
{
    state_lock();
    struct allocation *allocation = allocation_find(copy->span.start);
    bool same = allocation && allocation->serial == copy->serial;
    if (same)
        allocation_drop(allocation);
    state_unlock();
    return same;
}

bool allocation_take_next(const struct context *context, bool registered, struct allocation *taken)
{
    state_lock();
    struct allocation *at = allocation_first(end_of(taken), UINT64_MAX);
    while (at && (at->context != context || !kind_is_host(at->kind) ||
                  (at->kind == KIND_REGISTERED) != registered))
        at = allocation_first(end_of(at), UINT64_MAX);
    if (at) {
        *taken = *at;
        allocation_drop(at);
    }
    state_unlock();
    return at;
}

bool allocation_add(struct allocation allocation)
{
    static uint64_t serials;
    struct allocation *record = malloc(sizeof *record);
    if (!record)
        return false;
    *record = allocation;
    state_lock();
    record->serial = ++serials;
    bool added;
    while (!(added = range_index_add(&allocations, &record->span))) {
        struct allocation *stale = allocation_first(record->span.start, end_of(record));
        if (!stale || kind_is_host(stale->kind))
            break;
        allocation_drop(stale);
    }
    if (kind_is_host(record->kind) && !record->internal)
        host_allocations_hull = span_union(host_allocations_hull, record->span);
    if (added)
        allocation_set_synchronous(record, record->synchronous);
    state_unlock();
    if (!added)
        free(record);
    return added;
}

bool allocation_describe(uint64_t address, struct allocation *copy)
{
    state_lock();
    const struct allocation *allocation = allocation_find(address);
    *copy = allocation ? *allocation : (struct allocation){0};
    state_unlock();
    return allocation;
}

enum memory_kind drop_allocation_at(uint64_t start)
{
    state_lock();
    struct allocation *allocation = allocation_find(start);
    enum memory_kind kind =
        allocation && allocation->span.start == start ? allocation->kind : KIND_NONE;
    if (kind == KIND_DEVICE || kind == KIND_POOL)
        allocation_drop(allocation);
    state_unlock();
    return kind;
}

static bool is_usable(const struct allocation *allocation)
{
    if (allocation->kind == KIND_REGISTERED)
        return allocation->context == this_thread.context &&
               !(allocation->flags & CU_MEMHOSTREGISTER_READ_ONLY);
    return kind_is_host(allocation->kind) || (!allocation->synchronous && allocation->context &&
                                              allocation->context == this_thread.context);
}

enum memory_kind usable_kind(uint64_t start, uint64_t size)
{
    if (is_plain_memory(start, size))
        return KIND_DEVICE;
    const struct allocation *first = allocation_find(start);
    for (const struct allocation *at = first; size && at && is_usable(at);) {
        if (size <= end_of(at) - start)
            return first->kind;
        at = first->reservation && first->kind == KIND_MAPPED ? allocation_find(end_of(at)) : NULL;
        if (at && (at->reservation != first->reservation || at->kind != KIND_MAPPED))
            break;
    }
    return KIND_NONE;
}

// A memset of host memory may be synchronous, so it is not deferred.
bool can_fill(uint64_t start, size_t element_size, size_t count)
{
    state_lock();
    enum memory_kind kind = usable_kind(start, mul_sat(count, element_size));
    state_unlock();
    return start % element_size == 0 && kind && !kind_is_host(kind);
}

bool can_fill_rows(uint64_t start, size_t element_size, size_t width, size_t height, size_t pitch)
{
    size_t stride = pitch / element_size;
    return width && height && height <= INT32_MAX && pitch <= INT32_MAX &&
           pitch % element_size == 0 && width <= stride &&
           can_fill(start, element_size, (height - 1) * stride + width);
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
