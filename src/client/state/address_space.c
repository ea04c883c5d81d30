#include "client/state/address_space.h"

#include "base/log.h"
#include "os/maps.h"
#include "protocol/layout.h"

// Anything larger in the low band is a sanitizer's shadow, where the program keeps no data.
#define OWN_SPAN_SIZE_LIMIT (512 * GIB)

// Written once, before CUDA starts.
static struct span window;
static bool window_is_held;
static const struct hello *described;

struct survey {
    struct hello *hello;
    uint64_t free_from;
};

static void note_own(struct hello *hello, uint64_t start, uint64_t end)
{
    struct span *last = hello->own_span_count ? &hello->own_spans[hello->own_span_count - 1] : NULL;
    if (last && (last->start + last->size == start || hello->own_span_count == HELLO_OWN_SPANS))
        last->size = end - last->start;
    else
        hello->own_spans[hello->own_span_count++] = (struct span){start, end - start};
}

static bool hold_gap_before(const struct mapping *mapping, void *argument)
{
    struct survey *survey = argument;
    uint64_t band_end = LOW_BAND.start + LOW_BAND.size;
    uint64_t start = min_u64(max_u64(mapping->start, survey->free_from), band_end);
    uint64_t end = min_u64(mapping->end, band_end);
    if (start > survey->free_from)
        hold_addresses((struct span){survey->free_from, start - survey->free_from});
    if (start < end && mapping->end - mapping->start <= OWN_SPAN_SIZE_LIMIT)
        note_own(survey->hello, start, end);
    survey->free_from = max_u64(start, end);
    return survey->free_from < band_end;
}

void address_space_hold(struct hello *hello)
{
    if (described)
        return;
    for (unsigned number = 0; number < WINDOW_COUNT && !window_is_held; number++) {
        window_is_held = hold_addresses(layout_window(number));
        hello->window = window_is_held ? number : 0;
    }
    if (!window_is_held) // as under ThreadSanitizer or `ulimit -v`, where nothing lands there
                         // anyway
        log_info("no address window could be held for the worker; going on with the first");
    window = layout_window(hello->window);
    // Go and the JVM keep their heaps in the low band.
    if (!hold_addresses(LOW_BAND))
        maps_walk(hold_gap_before, &(struct survey){hello, LOW_BAND.start});
    described = hello;
}

bool address_is_workers(uint64_t address)
{
    if (address - LOW_BAND.start >= LOW_BAND.size)
        return address - window.start < window.size;
    for (size_t i = 0; i < described->own_span_count; i++)
        if (address - described->own_spans[i].start < described->own_spans[i].size)
            return false;
    return true;
}

bool address_space_holds(struct span pages)
{
    return window_is_held && address_is_workers(pages.start) &&
           address_is_workers(pages.start + pages.size - 1);
}
