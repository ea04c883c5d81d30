#include "client/shadows.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/handle_map.h"
#include "client/address_space.h"
#include "client/call.h"
#include "client/pinned_limits.h"
#include "client/remote.h"
#include "wire/layout.h"
#include "wire/shared_file.h"

// Gateways know memory by the worker's address, which several variables may share. So each
// variable's pages go by a made-up one, far above any real address.
#define VARIABLE_PLACES ((uint64_t)1 << 63)

atomic_bool has_managed_variables;

static int shadow_file = -1;

static bool open_shadow_file(size_t wanted)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    if (shadow_file < 0)
        shadow_file = shared_file_create("culvert-shadow", USER_ADDRESS_LIMIT);
    bool ready = shadow_file >= 0;
    if (!ready)
        explain_shared_memory_failure(wanted);
    pthread_mutex_unlock(&lock);
    return ready;
}

static bool has_neighbour(const struct range_index *neighbours, uint64_t page, bool in_place_only)
{
    uint64_t from = page;
    for (const struct span *at; (at = range_index_first(neighbours, from, page + PAGE_BYTES));) {
        if (!in_place_only || ((const struct shadow *)at)->device_start == at->start)
            return true;
        from = at->start + at->size;
    }
    return false;
}

// Its pages, less the first and last if a neighbour has them too.
static struct span own_pages(const struct shadow *shadow, const struct range_index *neighbours,
                             bool in_place_only)
{
    struct span pages = pages_of(shadow->span.start, shadow->span.size);
    if (has_neighbour(neighbours, pages.start, in_place_only))
        pages = (struct span){pages.start + PAGE_BYTES, pages.size - PAGE_BYTES};
    if (pages.size &&
        has_neighbour(neighbours, pages.start + pages.size - PAGE_BYTES, in_place_only))
        pages.size -= PAGE_BYTES;
    return pages;
}

static CUresult map_in_worker(struct shadow *shadow, const struct range_index *neighbours, int file,
                              uint64_t offset)
{
    struct span all = pages_of(shadow->span.start, shadow->span.size);
    struct span own = own_pages(shadow, neighbours, true);
    shadow->device_start = shadow->span.start;
    CUresult result =
        own.size ? worker_map(file, (struct span){offset + (own.start - all.start), own.size},
                              &own.start)
                 : CUDA_SUCCESS;
    if (result != CUDA_ERROR_ALREADY_MAPPED)
        return result;
    uint64_t elsewhere = 0;
    result = worker_map(file, (struct span){offset, all.size}, &elsewhere);
    shadow->device_start = elsewhere + (shadow->span.start - all.start);
    return result;
}

CUresult shadow_make(struct shadow *shadow, const struct range_index *neighbours, int file,
                     uint64_t offset)
{
    shadow->view = NULL;
    if (file >= 0)
        return map_in_worker(shadow, neighbours, file, offset);
    struct span pages = pages_of(shadow->span.start, shadow->span.size);
    if (!pinned_memory_has_room(pages.size) || !open_shadow_file(pages.size))
        return CUDA_ERROR_OUT_OF_MEMORY;
    uint8_t *view = shared_file_map(shadow_file, pages.start, pages.size);
    if (!view) {
        explain_shared_memory_failure(pages.size);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    shadow->view = view + (shadow->span.start - pages.start);
    CUresult result = map_in_worker(shadow, neighbours, shadow_file, pages.start);
    if (result)
        munmap(view, pages.size);
    return result;
}

void shadow_remove(const struct shadow *shadow, const struct range_index *neighbours)
{
    struct span mapped = shadow->device_start == shadow->span.start
                             ? own_pages(shadow, neighbours, true)
                             : pages_of(shadow->device_start, shadow->span.size);
    if (mapped.size)
        worker_unmap(mapped);
    if (!shadow->view)
        return;
    struct span view = pages_of((uintptr_t)shadow->view, shadow->span.size);
    munmap((void *)view.start, view.size);
    struct span unused = own_pages(shadow, neighbours, false);
    if (unused.size)
        fallocate(shadow_file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)unused.start,
                  (off_t)unused.size);
}

// The worker's copy starts as zeros, so that what differs from that is all that it sends.
static CUresult mirror_afresh(struct span variable, uint64_t owner, struct span *place)
{
    static uint64_t next_place = VARIABLE_PLACES;
    struct span pages = pages_of(variable.start, variable.size);
    file_token token = connection_send_file(shadow_file);
    if (token && connection.remote) {
        if (place->size)
            remote_tell_of(NOTE_UNMAP, *place);
        *place = (struct span){next_place, pages.size};
        next_place += pages.size;
        fallocate(shadow_file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)variable.start,
                  (off_t)variable.size);
        remote_tell((struct note){NOTE_MAP, 0, token, pages});
        remote_tell((struct note){NOTE_PLACE, 0, token, *place});
        remote_expose(*place);
    }
    return rpc_cvMirrorVariable(token, variable.start, variable.size, owner);
}

static CUresult mirror_variable(struct span variable, uint64_t owner)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct handle_map places; // by the variable's address
    int is_mirrored = 0;
    pthread_mutex_lock(&lock);
    struct span *place = handle_map_get(&places, variable.start);
    if (place && connection.remote)
        rpc_cvIsMirrored(variable.start, &is_mirrored);
    if (!place && (place = calloc(1, sizeof *place)) &&
        !handle_map_put(&places, variable.start, place)) {
        free(place);
        place = NULL;
    }
    CUresult result = is_mirrored ? CUDA_SUCCESS
                      : place     ? mirror_afresh(variable, owner, place)
                                  : CUDA_ERROR_OUT_OF_MEMORY;
    pthread_mutex_unlock(&lock);
    return result;
}

// These pages are held for the worker and are not the program's, so they can be mapped over.
CUresult shadow_managed_variable(struct span variable, uint64_t owner)
{
    struct span pages = pages_of(variable.start, variable.size);
    if (!address_space_holds(pages))
        return REFUSE("a __managed__ variable", "its address is not free in this process");
    if (!open_shadow_file(pages.size))
        return CUDA_ERROR_OUT_OF_MEMORY;
    has_managed_variables = true;
    CUresult result = mirror_variable(variable, owner);
    if (!result && mmap((void *)pages.start, pages.size, PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_FIXED, shadow_file, (off_t)pages.start) == MAP_FAILED)
        result = CUDA_ERROR_OUT_OF_MEMORY;
    return result;
}
