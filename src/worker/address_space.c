#include "worker/address_space.h"

#include <errno.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "base/maps.h"
#include "wire/layout.h"
#include "worker/driver.h"
#include "worker/files.h"
#include "worker/guard.h"
#include "worker/guard_spans.h"

#define FILLER_LIMIT 256

// Written before any other thread starts.
static struct span fillers[FILLER_LIMIT];
static size_t filler_count;
static struct span window;

// A confined worker never takes back an address that its client has had, since a graph or a queued
// copy may still name it. It holds those that are vacant for the client's next mappings.
static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static struct range_index mapped;
static struct range_index vacant;

struct survey {
    struct span window;
    uint64_t free_from;
};

static void plan_filler(uint64_t start, uint64_t end)
{
    if (start < end && filler_count < FILLER_LIMIT)
        fillers[filler_count++] = (struct span){start, end - start};
}

// The gap under the stack is its room to grow, and mmap never looks there.
static bool plan_gap_before(const struct mapping *mapping, void *argument)
{
    struct survey *survey = argument;
    if (strcmp(mapping->path, "[stack]") == 0 || mapping->start >= USER_ADDRESS_LIMIT)
        return false;
    plan_filler(survey->free_from, smaller(mapping->start, survey->window.start));
    plan_filler(larger(survey->free_from, survey->window.start + survey->window.size),
                mapping->start);
    survey->free_from = larger(survey->free_from, mapping->end);
    return true;
}

static bool mmap_lands_in_window(void)
{
    void *probe = mmap(NULL, GIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (probe != MAP_FAILED)
        munmap(probe, GIB);
    return (uintptr_t)probe - window.start < window.size;
}

bool address_space_confine(const struct hello *hello)
{
    struct survey survey = {layout_window(hello->window), LOW_BAND.start + LOW_BAND.size};
    maps_walk(plan_gap_before, &survey);
    for (size_t i = 0; i < hello->own_span_count; i++)
        plan_filler(hello->own_spans[i].start,
                    hello->own_spans[i].start + hello->own_spans[i].size);
    size_t held = 0;
    for (size_t i = 0; i < filler_count; i++)
        if (hold_addresses(fillers[i]))
            fillers[held++] = fillers[i];
    filler_count = held;
    window = survey.window;
    return mmap_lands_in_window();
}

static bool is_filler(struct span span)
{
    for (size_t i = 0; i < filler_count; i++)
        if (span.size <= fillers[i].size &&
            span.start - fillers[i].start <= fillers[i].size - span.size)
            return true;
    return false;
}

bool address_space_is_clients(struct span bytes)
{
    pthread_rwlock_rdlock(&lock);
    bool covered = spans_cover(&mapped, bytes);
    pthread_rwlock_unlock(&lock);
    return covered;
}

// Zero if there is none.
static uint64_t find_vacancy(uint64_t size)
{
    const struct span *at;
    for (uint64_t from = window.start; (at = range_index_first(&vacant, from, span_end(window)));
         from = span_end(*at)) {
        struct span inside = span_intersection(*at, window);
        if (inside.size >= size)
            return inside.start;
    }
    return 0;
}

// Where some of the pages are vacant, holds the others too. False if any is in use.
static bool widen_vacancy(struct span pages)
{
    if (!range_index_first(&vacant, pages.start, span_end(pages)))
        return false;
    for (uint64_t from = pages.start; from < span_end(pages);) {
        const struct span *next = range_index_first(&vacant, from, span_end(pages));
        struct span gap = span_between(from, next ? larger(next->start, from) : span_end(pages));
        from = next ? span_end(*next) : span_end(pages);
        if (gap.size && !hold_addresses(gap))
            return false;
        spans_add(&vacant, gap);
    }
    return true;
}

// Needs the lock.
static CUresult map_pages(int descriptor, uint64_t offset, uint64_t size, uint64_t *address)
{
    struct span wanted = {*address ? *address : find_vacancy(size), size};
    int placement = !wanted.start                                ? 0
                    : is_filler(wanted) || widen_vacancy(wanted) ? MAP_FIXED
                                                                 : MAP_FIXED_NOREPLACE;
    void *pages = mmap((void *)wanted.start, size, PROT_READ | PROT_WRITE, MAP_SHARED | placement,
                       descriptor, (off_t)offset);
    if (pages == MAP_FAILED)
        return errno == ENOMEM ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_ALREADY_MAPPED;
    if (wanted.start && (uintptr_t)pages != wanted.start) { // before Linux 4.17
        munmap(pages, size);
        return CUDA_ERROR_ALREADY_MAPPED;
    }
    *address = (uintptr_t)pages;
    if (guard_is_on) {
        spans_remove(&vacant, (struct span){*address, size});
        spans_add(&mapped, (struct span){*address, size});
    }
    return CUDA_SUCCESS;
}

CUresult worker_cvMapHost(file_token file, uint64_t offset, uint64_t size, uint64_t *address)
{
    int descriptor = file_take(file);
    struct stat facts;
    if (descriptor < 0)
        return CUDA_ERROR_OPERATING_SYSTEM;
    CUresult result = CUDA_ERROR_INVALID_VALUE;
    if (address && size && fstat(descriptor, &facts) == 0 && size <= USER_ADDRESS_LIMIT &&
        *address <= USER_ADDRESS_LIMIT && *address % PAGE_BYTES == 0 &&
        offset <= USER_ADDRESS_LIMIT && offset + size <= round_up(facts.st_size, PAGE_BYTES)) {
        pthread_rwlock_wrlock(&lock);
        result = map_pages(descriptor, offset, round_up(size, PAGE_BYTES), address);
        pthread_rwlock_unlock(&lock);
    }
    close(descriptor);
    return result;
}

// Freeing the pages may take long, so copies do not wait for it.
static CUresult vacate(struct span pages)
{
    pthread_rwlock_wrlock(&lock);
    bool is_clients = spans_cover(&mapped, pages);
    if (is_clients)
        spans_remove(&mapped, pages);
    pthread_rwlock_unlock(&lock);
    if (!is_clients) {
        log_once(LOG_WARN, "cvUnmapHost was refused: this client has not mapped those addresses");
        return CUDA_ERROR_INVALID_VALUE;
    }
    return_to_hold(pages);
    pthread_rwlock_wrlock(&lock);
    if (!is_filler(pages))
        spans_add(&vacant, pages);
    pthread_rwlock_unlock(&lock);
    return CUDA_SUCCESS;
}

CUresult worker_cvUnmapHost(uint64_t address, uint64_t size)
{
    if (!size || size > USER_ADDRESS_LIMIT || address % PAGE_BYTES)
        return CUDA_ERROR_INVALID_VALUE;
    struct span pages = {address, round_up(size, PAGE_BYTES)};
    if (guard_is_on)
        return vacate(pages);
    if (is_filler(pages))
        return_to_hold(pages);
    else if (munmap((void *)address, size) != 0)
        return CUDA_ERROR_INVALID_VALUE;
    return CUDA_SUCCESS;
}
