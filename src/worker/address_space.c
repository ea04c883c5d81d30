#include "worker/address_space.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/maps.h"
#include "wire/layout.h"
#include "worker/driver.h"
#include "worker/files.h"

#define FILLER_LIMIT 256

// Written before any other thread starts.
static struct span fillers[FILLER_LIMIT];
static size_t filler_count;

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

static bool mmap_lands_in(struct span window)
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
    return mmap_lands_in(survey.window);
}

static bool is_filler(struct span span)
{
    for (size_t i = 0; i < filler_count; i++)
        if (span.size <= fillers[i].size &&
            span.start - fillers[i].start <= fillers[i].size - span.size)
            return true;
    return false;
}

CUresult worker_cvMapHost(file_token file, uint64_t offset, uint64_t size, uint64_t *address)
{
    int descriptor = file_take(file);
    struct stat facts;
    if (descriptor < 0)
        return CUDA_ERROR_OPERATING_SYSTEM;
    CUresult result = CUDA_ERROR_INVALID_VALUE;
    if (address && size && fstat(descriptor, &facts) == 0 && size <= USER_ADDRESS_LIMIT &&
        offset <= USER_ADDRESS_LIMIT && offset + size <= round_up(facts.st_size, PAGE_BYTES)) {
        int placement = !*address                                  ? 0
                        : is_filler((struct span){*address, size}) ? MAP_FIXED
                                                                   : MAP_FIXED_NOREPLACE;
        void *pages = mmap((void *)*address, size, PROT_READ | PROT_WRITE, MAP_SHARED | placement,
                           descriptor, (off_t)offset);
        if (pages == MAP_FAILED) {
            result = errno == ENOMEM ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_ALREADY_MAPPED;
        } else if (*address && (uintptr_t)pages != *address) { // before Linux 4.17
            munmap(pages, size);
            result = CUDA_ERROR_ALREADY_MAPPED;
        } else {
            *address = (uintptr_t)pages;
            result = CUDA_SUCCESS;
        }
    }
    close(descriptor);
    return result;
}

CUresult worker_cvUnmapHost(uint64_t address, uint64_t size)
{
    if (is_filler((struct span){address, size}))
        return_to_hold((struct span){address, size});
    else if (munmap((void *)address, size) != 0)
        return CUDA_ERROR_INVALID_VALUE;
    return CUDA_SUCCESS;
}
