#include "net/gateway/common/regions.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "net/gateway/common/bulk.h"
#include "net/gateway/common/session.h"
#include "os/shared_file.h"

struct range_index regions;
struct range_index coherent_regions;

struct region *region_next(const struct range_index *index, struct span *rest, struct span *part)
{
    struct region *region =
        rest->size ? (struct region *)range_index_first(index, rest->start, span_end(*rest)) : NULL;
    if (region) {
        *part = span_intersection(*rest, region->span);
        *rest = span_after(*rest, *part);
    }
    return region;
}

_Atomic uint32_t *region_fence(uint64_t address)
{
    const struct region *region = region_find(address);
    return region && address % sizeof(uint32_t) == 0
               ? (_Atomic uint32_t *)region_at(region, address)
               : NULL;
}

// Adds the part of `whole` as a region of its own.
static struct region *add_part(const struct region *whole, struct span part)
{
    struct region *region = part.size ? malloc(sizeof *region) : NULL;
    if (region) {
        *region = *whole;
        region->span = part;
        region->used = span_intersection(whole->used, part);
        region->bytes = region_at(whole, part.start);
        region->baseline =
            whole->baseline ? whole->baseline + (part.start - whole->span.start) : NULL;
        if (!range_index_add(&regions, &region->span)) {
            free(region);
            region = NULL;
        }
    }
    if (part.size &&
        (!region || (region->baseline && !range_index_add(&coherent_regions, &region->span))))
        session_fail("a gateway ran out of memory");
    return region;
}

static bool are_whole_pages(struct span pages)
{
    return span_is_sound(pages) && (pages.start | pages.size) % PAGE_BYTES == 0;
}

struct region *region_add(struct span pages, int file, uint64_t offset)
{
    if (!session_expect(are_whole_pages(pages) &&
                            !range_index_first(&regions, pages.start, span_end(pages)),
                        "a mapping"))
        return NULL;
    struct region whole = {pages, shared_file_map_aligned(file, offset, pages.size), NULL, pages};
    return whole.bytes ? add_part(&whole, pages) : NULL;
}

void regions_remove(struct span pages)
{
    if (!session_expect(are_whole_pages(pages), "an unmapping"))
        return;
    struct span part;
    for (struct region *region; (region = region_next(&regions, &pages, &part)); free(region)) {
        range_index_remove(&regions, &region->span);
        range_index_remove(&coherent_regions, &region->span);
        add_part(region, span_between(region->span.start, part.start));
        add_part(region, span_after(region->span, part));
        unmap_after_bulk(region_at(region, part.start), part.size);
        if (region->baseline)
            munmap(region->baseline + (part.start - region->span.start), part.size);
    }
}

void region_expose(struct region *region)
{
    if (region->baseline)
        return;
    uint8_t *baseline = mmap(NULL, region->span.size, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (baseline == MAP_FAILED || !range_index_add(&coherent_regions, &region->span)) {
        session_fail("a gateway has no memory to mirror %zu MiB of host memory",
                     (size_t)region->span.size / MIB);
        return;
    }
    struct span rest = span_intersection(region->copied, region->span);
    for (struct span part; rest.size; rest = span_after(rest, part)) {
        part = (struct span){rest.start, min_u64(rest.size, LONG_WORK_BYTES)};
        memcpy(baseline + (part.start - region->span.start), region_at(region, part.start),
               part.size);
        session_keep_alive();
    }
    region->baseline = baseline;
}
