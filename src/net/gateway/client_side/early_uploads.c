#include "net/gateway/client_side/early_uploads.h"

#include <stdlib.h>

#include "net/gateway/common/bulk.h"
#include "net/gateway/common/session.h"
#include "net/gateway/common/transfers.h"
#include "os/copy_pool.h"

struct early_upload {
    struct early_upload *next;
    uint64_t fence;
    struct span source;
    struct span blocks; // that the snapshot covers
    uint8_t snapshot[];
};

static struct early_upload *uploads;

// The source's region, if it needs a snapshot: coherent memory is searched in any case.
static struct region *region_of(const struct early_upload *upload)
{
    struct region *region = region_find(upload->source.start);
    return region && !region->baseline && span_end(upload->source) <= span_end(region->span)
               ? region
               : NULL;
}

void early_upload_add(const struct memory_command *command)
{
    struct early_upload wanted = {uploads, command->argument, command->span};
    const struct region *region = region_of(&wanted);
    if (region)
        wanted.blocks = span_between(round_down(wanted.source.start, CHANGE_BYTES),
                                     round_up(span_end(wanted.source), CHANGE_BYTES));
    struct early_upload *upload = malloc(sizeof *upload + wanted.blocks.size);
    if (!upload) {
        session_fail("the gateway ran out of memory");
        return;
    }
    *(uploads = upload) = wanted;
    if (region)
        pool_copy(upload->snapshot, region_at(region, wanted.blocks.start), wanted.blocks.size);
}

uint64_t early_uploads_retire(struct span fences)
{
    uint64_t size = 0;
    for (struct early_upload **link = &uploads, *at; (at = *link);) {
        if (!span_holds(fences, at->fence)) {
            link = &at->next;
            continue;
        }
        *link = at->next;
        size += at->source.size;
        free(at);
    }
    return size;
}

// Waiting for room may retire uploads, so the search starts again after it.
void early_uploads_recheck(void)
{
    for (struct early_upload *at = uploads; at;) {
        const struct region *region = at->blocks.size ? region_of(at) : NULL;
        struct span rest = region ? at->source : (struct span){0};
        for (struct span piece; rest.size && link_has_room(session_link);
             rest = span_after(rest, piece)) {
            struct replica source = {at->blocks.start, region_at(region, at->blocks.start),
                                     at->snapshot};
            piece = (struct span){rest.start, min_u64(rest.size, PUBLISHED_PIECE_BYTES)};
            size_t count = publisher_search(&publisher, source, piece, false, false);
            transfers_inspect(publisher.piece, count * sizeof *publisher.piece);
        }
        at = !rest.size ? at->next : session_await_room() ? uploads : NULL;
    }
}

void early_uploads_note_arrival(const struct packet *packet, size_t payload_size)
{
    const struct change *changes = (const void *)packet->payload;
    size_t count = packet->kind == PACKET_CHANGES ? payload_size / sizeof *changes : 0;
    for (struct early_upload *at = uploads; at; at = at->next) {
        for (size_t i = 0; i < count; i++)
            if (span_holds(at->blocks, changes[i].address))
                change_apply((struct replica){at->blocks.start, at->snapshot, NULL}, &changes[i]);
        struct span part = span_intersection(at->blocks, packet->span);
        const struct region *region = part.size && !count ? region_of(at) : NULL;
        if (!region)
            continue;
        bulk_await_all();
        memcpy(at->snapshot + (part.start - at->blocks.start),
               packet->kind == PACKET_WRITE ? packet->payload + (part.start - packet->span.start)
                                            : region_at(region, part.start),
               part.size);
    }
}
