#include "worker/core/address_space.h"

#include <errno.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "os/maps.h"
#include "protocol/layout.h"
#include "worker/core/driver.h"
#include "worker/core/span_set.h"

#define FILLER_LIMIT 256
// Neighbours stay neighbours at their aliases, which for heaps and stacks lie outside the windows.
#define ALIAS_DISTANCE (20 * TIB)

// Written before any other thread starts.
static struct span fillers[FILLER_LIMIT];
static size_t filler_count;
static struct span window;

// A worker never takes back an address that its client has had, since a graph or a queued
// copy may still name it. It holds those that are vacant for the client's next mappings.
static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static struct range_index mapped;
static struct range_index vacant;
static struct range_index reserved;
static struct range_index doubled;  // the part of `mapped` whose pages are there twice
static _Atomic uint64_t half_bytes; // counts a page that is mapped once as two

_Atomic uint64_t bytes_mapped_in_reservations;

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
    plan_filler(survey->free_from, min_u64(mapping->start, survey->window.start));
    plan_filler(max_u64(survey->free_from, survey->window.start + survey->window.size),
                mapping->start);
    survey->free_from = max_u64(survey->free_from, mapping->end);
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

static bool are_whole_pages(struct span pages)
{
    return pages.start && pages.size && (pages.start | pages.size) % PAGE_BYTES == 0 &&
           pages.start < USER_ADDRESS_LIMIT && pages.size <= USER_ADDRESS_LIMIT - pages.start;
}

bool address_space_is_clients(struct span bytes)
{
    if (span_covers(serving.buffers[0], bytes) || span_covers(serving.buffers[1], bytes))
        return true;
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
        struct span gap = span_between(from, next ? max_u64(next->start, from) : span_end(pages));
        from = next ? span_end(*next) : span_end(pages);
        if (gap.size && !hold_addresses(gap))
            return false;
        spans_add(&vacant, gap);
    }
    return true;
}

// Maps the file at `pages`, or anywhere if they start at zero. Needs the lock.
static CUresult map_pages(int descriptor, uint64_t offset, struct span *pages, int protection)
{
    struct span wanted = {pages->start ? pages->start : find_vacancy(pages->size), pages->size};
    if (wanted.start && range_index_first(&mapped, wanted.start, span_end(wanted)))
        return CUDA_ERROR_ALREADY_MAPPED;
    int flags =
        MAP_SHARED | (!wanted.start ? 0
                      : is_filler(wanted) || spans_cover(&reserved, wanted) || widen_vacancy(wanted)
                          ? MAP_FIXED
                          : MAP_FIXED_NOREPLACE);
    void *got =
        mmap((void *)wanted.start, wanted.size, protection, flags, descriptor, (off_t)offset);
    if (got == MAP_FAILED && errno == EACCES)
        got = mmap((void *)wanted.start, wanted.size, PROT_READ, flags, descriptor, (off_t)offset);
    if (got == MAP_FAILED)
        return errno == ENOMEM ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_ALREADY_MAPPED;
    if (wanted.start && (uintptr_t)got != wanted.start) { // before Linux 4.17
        munmap(got, wanted.size);
        return CUDA_ERROR_ALREADY_MAPPED;
    }
    pages->start = (uintptr_t)got;
    spans_remove(&vacant, *pages);
    spans_add(&mapped, *pages);
    half_bytes += 2 * pages->size;
    bytes_mapped_in_reservations += spans_bytes_in(&reserved, *pages);
    return CUDA_SUCCESS;
}

// Freeing the pages may take long, so copies do not wait for it.
static CUresult vacate(struct span pages)
{
    pthread_rwlock_wrlock(&lock);
    bool is_clients = are_whole_pages(pages) && spans_cover(&mapped, pages);
    if (is_clients) {
        half_bytes -= 2 * pages.size - spans_bytes_in(&doubled, pages);
        bytes_mapped_in_reservations -= spans_bytes_in(&reserved, pages);
        spans_remove(&mapped, pages);
        spans_remove(&doubled, pages);
    }
    pthread_rwlock_unlock(&lock);
    if (!is_clients) {
        log_once(LOG_WARN, "cvUnmapHost was refused: this client has not mapped those addresses");
        return CUDA_ERROR_INVALID_VALUE;
    }
    return_to_hold(pages);
    pthread_rwlock_wrlock(&lock);
    if (!is_filler(pages) && !spans_cover(&reserved, pages))
        spans_add(&vacant, pages);
    pthread_rwlock_unlock(&lock);
    return CUDA_SUCCESS;
}

static CUresult place(int descriptor, uint64_t offset, struct span home, int placement,
                      uint64_t *alias)
{
    const int access = PROT_READ | PROT_WRITE;
    struct span other = {(home.start - ALIAS_DISTANCE) % USER_ADDRESS_LIMIT, home.size};
    pthread_rwlock_wrlock(&lock);
    CUresult result =
        placement == PLACE_AT_ALIAS
            ? CUDA_SUCCESS
            : map_pages(descriptor, offset, &home, placement == PLACE_FENCED ? PROT_NONE : access);
    bool has_home = !result && placement != PLACE_AT_ALIAS;
    if (result || placement == PLACE_AT_HOME) {
        other.start = 0;
    } else if (!are_whole_pages(other) || map_pages(descriptor, offset, &other, access)) {
        other.start = 0;
        result = map_pages(descriptor, offset, &other, access);
    }
    if (!result && has_home && other.start) {
        spans_add(&doubled, home);
        spans_add(&doubled, other);
        half_bytes -= 2 * home.size;
    }
    pthread_rwlock_unlock(&lock);
    if (result && has_home)
        vacate(home);
    *alias = other.start;
    return result;
}

CUresult address_space_map(int descriptor, uint64_t offset, struct span home, int placement,
                           uint64_t *alias)
{
    struct stat facts;
    bool is_sound = alias && are_whole_pages(home) && (unsigned)placement <= PLACE_FENCED &&
                    fstat(descriptor, &facts) == 0 && offset <= USER_ADDRESS_LIMIT &&
                    offset + home.size <= round_up(facts.st_size, PAGE_BYTES);
    return is_sound ? place(descriptor, offset, home, placement, alias) : CUDA_ERROR_INVALID_VALUE;
}

CUresult address_space_unmap(uint64_t home, uint64_t alias, uint64_t size)
{
    CUresult result = home || !alias ? vacate((struct span){home, size}) : CUDA_SUCCESS;
    return result || !alias ? result : vacate((struct span){alias, size});
}

void address_space_reserve(struct span span)
{
    pthread_rwlock_wrlock(&lock);
    if (are_whole_pages(span))
        spans_add(&reserved, span);
    pthread_rwlock_unlock(&lock);
}

void address_space_unreserve(struct span span)
{
    pthread_rwlock_wrlock(&lock);
    if (are_whole_pages(span))
        spans_remove(&reserved, span);
    pthread_rwlock_unlock(&lock);
}

bool address_space_is_mapped_in_reservation(struct span span)
{
    pthread_rwlock_rdlock(&lock);
    bool is_mapped =
        are_whole_pages(span) && spans_bytes_in(&mapped, span) && spans_bytes_in(&reserved, span);
    pthread_rwlock_unlock(&lock);
    return is_mapped;
}

uint64_t address_space_client_bytes(void)
{
    return half_bytes / 2;
}

bool address_space_open(struct span pages)
{
    pthread_rwlock_rdlock(&lock);
    bool opened = spans_cover(&mapped, pages) &&
                  (mprotect((void *)pages.start, pages.size, PROT_READ | PROT_WRITE) == 0 ||
                   mprotect((void *)pages.start, pages.size, PROT_READ) == 0);
    pthread_rwlock_unlock(&lock);
    return opened;
}
