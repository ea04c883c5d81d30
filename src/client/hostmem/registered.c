#include "client/hostmem/registered.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/log.h"
#include "client/hostmem/forks.h"
#include "client/hostmem/loans.h"
#include "client/hostmem/mirror.h"
#include "client/hostmem/pinned_limits.h"
#include "client/hostmem/ranges.h"
#include "client/hostmem/remote.h"
#include "os/maps.h"

struct survey {
    struct span pages;
    bool read_only;
    uint64_t good_until;
    struct source source; // has the file of a shared mapping that holds all the pages
};

static bool inspect(const struct mapping *mapping, void *argument)
{
    struct survey *survey = argument;
    uint64_t end = span_end(survey->pages);
    if (mapping->start > survey->good_until || !mapping->readable ||
        (!mapping->writable && !survey->read_only))
        return false;
    if (mapping->shared && mapping->start <= survey->pages.start && end <= mapping->end) {
        survey->source.file = mapping_open(mapping, mapping->writable ? O_RDWR : O_RDONLY);
        survey->source.offset = mapping->offset + (survey->pages.start - mapping->start);
    }
    survey->good_until = mapping->end;
    return mapping->end < end;
}

static CUresult check_unclaimed(struct span span)
{
    state_lock();
    const struct allocation *other = allocation_first(span.start, span_end(span));
    CUresult result = !other                           ? CUDA_SUCCESS
                      : other->kind == KIND_REGISTERED ? CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
                                                       : CUDA_ERROR_INVALID_VALUE;
    state_unlock();
    return result;
}

// A page that another use has already decides for the rest. Being shared, it cannot be fenced.
static enum placement placement_for(struct span pages, unsigned flags)
{
    pthread_mutex_lock(&layout_lock);
    const struct host_range *neighbour = range_first(&host_ranges, pages);
    enum placement placement = !neighbour || neighbour->is_at_home ? PLACE_AT_HOME : PLACE_AT_ALIAS;
    pthread_mutex_unlock(&layout_lock);
    return !neighbour && connection.remote && !remote_is_strict() &&
                   !(flags & CU_MEMHOSTREGISTER_DEVICEMAP)
               ? PLACE_FENCED
               : placement;
}

static CUresult hold_pages(struct span pages, unsigned flags, enum placement placement)
{
    struct survey survey = {
        pages, flags & CU_MEMHOSTREGISTER_READ_ONLY, pages.start, {-1, 0, placement, true}};
    if (maps_walk_from(pages.start, inspect, &survey) && survey.good_until < span_end(pages))
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = pinned_memory_has_room(bytes_not_resident(pages))
                          ? ranges_hold(pages, USE_OWNER, survey.source)
                          : CUDA_ERROR_OUT_OF_MEMORY;
    if (survey.source.file >= 0)
        close(survey.source.file);
    forks_watch();
    if (!result && !ranges_move_in(pages, pages_may_move(pages))) {
        mirrors_start_polling();
        if (pages.size >= COSTLY_BYTES)
            log_once(LOG_WARN,
                     "%zu MiB of registered memory cannot be shared with the worker, which makes "
                     "every launch and wait slow; allocate it with cudaHostAlloc instead",
                     (size_t)pages.size / MIB);
    }
    return result;
}

// Needs the registration lock.
static CUresult add(struct allocation wanted)
{
    struct span pages = pages_of(wanted.span.start, wanted.span.size);
    enum placement placement = placement_for(pages, wanted.flags);
    CUresult result = check_unclaimed(wanted.span);
    if (result || (result = hold_pages(pages, wanted.flags, placement)))
        return result;
    uint64_t home = ranges_worker_address(wanted.span, false);
    uint64_t alias = ranges_worker_address(wanted.span, true);
    wanted.copy_only = home && placement == PLACE_FENCED;
    wanted.device_start = home ? home : alias;
    wanted.copy_start = wanted.copy_only ? alias : wanted.device_start;
    if (!wanted.copy_only)
        remote_expose(wanted.span, true);
    result =
        wanted.copy_start
            ? rpc_cuMemHostRegister_v2((void *)wanted.copy_start, wanted.span.size, wanted.flags)
            : REFUSE("registering memory that is partly at the worker's own addresses",
                     "align it to pages, or turn address randomisation on");
    if (!result && wanted.copy_only)
        remote_tell((struct memory_command){COMMAND_COPY_ONLY, 0, alias, wanted.span});
    if (!result && !allocation_add(wanted)) {
        worker_unregister(wanted.context, wanted.copy_start);
        result = CUDA_ERROR_OUT_OF_MEMORY;
    }
    if (result)
        ranges_release(pages, USE_OWNER);
    return result;
}

CUresult registration_add(struct span bytes, unsigned flags)
{
    pthread_mutex_lock(&registration_lock);
    CUresult result =
        add((struct allocation){bytes, KIND_REGISTERED, flags, .context = this_thread.context});
    pthread_mutex_unlock(&registration_lock);
    return result;
}

CUresult registration_remove(const struct allocation *registration)
{
    pthread_mutex_lock(&registration_lock);
    if (registration->copy_only)
        remote_tell((struct memory_command){COMMAND_COPY_ONLY, .span = registration->span});
    CUresult result = worker_unregister(registration->context, registration->copy_start);
    ranges_release(pages_of(registration->span.start, registration->span.size), USE_OWNER);
    pthread_mutex_unlock(&registration_lock);
    return result;
}

void registrations_release_all(struct context *context)
{
    for (struct allocation taken = {0}; allocation_take_next(context, true, &taken);)
        ranges_release(pages_of(taken.span.start, taken.span.size), USE_OWNER);
}
