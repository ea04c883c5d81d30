#include "bridge/regions.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/handle_map.h"
#include "bridge/session.h"
#include "bridge/transfers.h"
#include "wire/shared_file.h"

#define UNPLACED_LIMIT 8192

struct range_index regions;
struct range_index exposed_regions;
uint64_t region_bytes;

static struct handle_map unplaced; // by the token of their file

struct region *region_first(const struct range_index *index, struct span span, struct span *part)
{
    struct region *region = (struct region *)range_index_first(index, span.start, span_end(span));
    if (region)
        *part = span_intersection(span, region->span);
    return region;
}

_Atomic uint32_t *region_fence(uint64_t address)
{
    const struct region *region = (struct region *)range_index_find(&regions, address);
    return region && address % sizeof(uint32_t) == 0
               ? (_Atomic uint32_t *)region_at(region, address)
               : NULL;
}

uint8_t *region_map(uint64_t token, int file, struct span pages)
{
    if (!session_expect(token && !handle_map_get(&unplaced, token) && span_is_sound(pages) &&
                            (pages.start | pages.size) % PAGE_BYTES == 0 &&
                            unplaced.count < UNPLACED_LIMIT,
                        "a mapping"))
        return NULL;
    struct region *region = calloc(1, sizeof *region);
    uint8_t *bytes = region ? shared_file_map_aligned(file, pages.start, pages.size) : NULL;
    if (!bytes || !handle_map_put(&unplaced, token, region)) {
        if (bytes)
            munmap(bytes, pages.size);
        free(region);
        return NULL;
    }
    *region = (struct region){.span.size = pages.size, .bytes = bytes};
    region_bytes += pages.size;
    return bytes;
}

static void release(const struct region *region, struct span part)
{
    unmap_after_bulk(region_at(region, part.start), part.size);
    if (region->twin)
        munmap(region->twin + (part.start - region->span.start), part.size);
    region_bytes -= part.size;
}

// Adds the part of `whole` as a region of its own.
static void add_part(const struct region *whole, struct span part)
{
    struct region *region = part.size ? malloc(sizeof *region) : NULL;
    if (region) {
        *region = *whole;
        region->span = part;
        region->bytes = region_at(whole, part.start);
        region->twin = whole->twin ? whole->twin + (part.start - whole->span.start) : NULL;
        if (!range_index_add(&regions, &region->span)) {
            free(region);
            region = NULL;
        }
    }
    if (part.size &&
        (!region || (region->twin && !range_index_add(&exposed_regions, &region->span))))
        session_fail("a gateway ran out of memory");
}

void region_place(uint64_t token, uint64_t address)
{
    struct region *region = handle_map_take(&unplaced, token);
    if (!region) // it could not be mapped, and the worker has said so
        return;
    struct span unused;
    region->span.start = address;
    if (address && session_expect(address % PAGE_BYTES == 0 && span_is_sound(region->span) &&
                                      !region_first(&regions, region->span, &unused),
                                  "a mapping's address"))
        add_part(region, region->span);
    else
        release(region, region->span);
    free(region);
}

void regions_remove(struct span pages)
{
    if (!session_expect(span_is_sound(pages) && (pages.start | pages.size) % PAGE_BYTES == 0,
                        "an unmapping"))
        return;
    struct span part;
    for (struct region *region; (region = region_first(&regions, pages, &part));) {
        range_index_remove(&regions, &region->span);
        range_index_remove(&exposed_regions, &region->span);
        add_part(region, (struct span){region->span.start, part.start - region->span.start});
        add_part(region, span_after(region->span, part));
        release(region, part);
        free(region);
    }
}

void region_expose(struct region *region)
{
    uint8_t *twin = mmap(NULL, region->span.size, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (twin == MAP_FAILED || !range_index_add(&exposed_regions, &region->span)) {
        session_fail("a gateway has no memory to mirror %zu MiB of host memory",
                     (size_t)region->span.size / MIB);
        return;
    }
    struct span rest = span_intersection(region->copied, region->span);
    for (struct span part; rest.size; rest = span_after(rest, part)) {
        part = (struct span){rest.start, smaller(rest.size, LONG_WORK_BYTES)};
        memcpy(twin + (part.start - region->span.start), region_at(region, part.start), part.size);
        session_breathe();
    }
    region->twin = twin;
}
