// cuMemHostRegister. The worker registers a shadow of the range, or the file that it shares.
#include "client/registered.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/maps.h"
#include "client/allocations.h"
#include "client/contexts.h"
#include "client/mirrors.h"
#include "client/remote.h"
#include "wire/layout.h"

struct survey {
    struct span pages;
    bool read_only;
    uint64_t good_until;
    int file; // of a shared mapping that holds the whole range
    uint64_t offset;
};

static bool inspect(const struct mapping *mapping, void *argument)
{
    struct survey *survey = argument;
    uint64_t end = survey->pages.start + survey->pages.size;
    if (mapping->end <= survey->good_until)
        return true;
    if (mapping->start > survey->good_until || !mapping->readable ||
        (!mapping->writable && !survey->read_only))
        return false;
    if (mapping->shared && mapping->writable && mapping->start <= survey->pages.start &&
        end <= mapping->end) {
        survey->file = mapping_open(mapping, O_RDWR);
        survey->offset = mapping->offset + (survey->pages.start - mapping->start);
    }
    survey->good_until = mapping->end;
    return mapping->end < end;
}

static CUresult check_unclaimed(struct span span)
{
    state_lock();
    const struct allocation *other = allocation_first(span.start, span.start + span.size);
    CUresult result = !other                           ? CUDA_SUCCESS
                      : other->kind == KIND_REGISTERED ? CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
                                                       : CUDA_ERROR_INVALID_VALUE;
    state_unlock();
    return result;
}

static CUresult make_shadow(struct allocation *registration)
{
    struct span pages = pages_of(registration->span.start, registration->span.size);
    struct survey survey = {pages, registration->flags & CU_MEMHOSTREGISTER_READ_ONLY, pages.start,
                            -1, 0};
    if (maps_walk(inspect, &survey) && survey.good_until < pages.start + pages.size)
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = mirror_add_registered(registration->span, survey.file, survey.offset,
                                            &registration->device_start);
    if (survey.file >= 0)
        close(survey.file);
    return result;
}

CUresult client_cuMemHostRegister_v2(void *start, size_t size, unsigned flags)
{
    struct allocation registration = {.span = {(uintptr_t)start, size},
                                      .kind = KIND_REGISTERED,
                                      .flags = flags,
                                      .context = this_thread.context};
    CUresult result = context_check_current();
    if (result)
        return result;
    if (!start || !size || size > USER_ADDRESS_LIMIT || (uintptr_t)start > USER_ADDRESS_LIMIT)
        return CUDA_ERROR_INVALID_VALUE;
    if (flags & CU_MEMHOSTREGISTER_IOMEMORY)
        return REFUSE("CU_MEMHOSTREGISTER_IOMEMORY", "another device's memory cannot be shared");
    if ((result = check_unclaimed(registration.span)) || (result = make_shadow(&registration)))
        return result;

    result = rpc_cuMemHostRegister_v2((void *)registration.device_start, size, flags);
    if (result) {
        mirror_remove_registered(registration.span.start);
        return result;
    }
    // Calls are searched for the program's addresses only, so a range that has another is exposed.
    if (flags & CU_MEMHOSTREGISTER_DEVICEMAP || mirrors_are_strict() ||
        registration.device_start != registration.span.start) {
        result = mirrors_expose(registration.span);
        remote_expose((struct span){registration.device_start, size});
    }
    if (result || !allocation_add(registration)) {
        context_unregister_host(registration.context, registration.device_start);
        mirror_remove_registered(registration.span.start);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    return CUDA_SUCCESS;
}

CUresult client_cuMemHostUnregister(void *start)
{
    CUresult result = connection_check();
    struct allocation found;
    if (result || !start)
        return result ? result : CUDA_ERROR_INVALID_VALUE;
    if (this_thread.in_callback)
        return CUDA_ERROR_NOT_PERMITTED;
    if (!allocation_describe((uintptr_t)start, &found))
        return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    if (found.kind != KIND_REGISTERED || found.span.start != (uintptr_t)start)
        return CUDA_ERROR_INVALID_VALUE;
    context_drain(found.context);
    if (!allocation_take(&found))
        return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    result = context_unregister_host(found.context, found.device_start);
    mirror_remove_registered(found.span.start);
    return result;
}

void registrations_release_all(struct context *context)
{
    for (struct allocation taken = {0}; allocation_take_next(context, true, &taken);)
        mirror_remove_registered(taken.span.start);
}
