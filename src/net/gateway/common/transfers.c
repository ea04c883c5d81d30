#include "net/gateway/common/transfers.h"

#include <stdatomic.h>

#include "net/gateway/common/bulk.h"
#include "net/gateway/common/session.h"
#include "os/copy_pool.h"

#define SMALLEST_BULK (128 * KIB)
#define PREFETCHED_CHANGES 64

static void send_changes(const struct change *changes, size_t count)
{
    session_send((struct packet){.kind = PACKET_CHANGES}, changes, count * sizeof *changes);
}

struct publisher publisher = {.send = send_changes};
void (*transfers_inspect)(const void *bytes, size_t size);

static void inspect(const uint8_t *bytes, size_t size)
{
    for (size_t at = 0; transfers_inspect && at < size; at += LONG_WORK_BYTES) {
        if (size > LONG_WORK_BYTES)
            session_keep_alive();
        transfers_inspect(bytes + at, min_u64(LONG_WORK_BYTES, size - at));
    }
}

void transfers_send_plain(struct span span, bool in_bulk)
{
    struct span part;
    struct span rest = span;
    for (const struct region *region;
         session_await_room() && (region = region_next(&regions, &rest, &part));) {
        const uint8_t *bytes = region_at(region, part.start);
        if (region->baseline)
            continue;
        if (in_bulk && part.size >= SMALLEST_BULK) {
            session_send((struct packet){PACKET_BULK, .span = part}, NULL, 0);
            bulk_send(bytes, part.size);
            session_keep_alive();
        } else {
            part.size = min_u64(part.size, PACKET_PAYLOAD_BYTES);
            rest = span_after(span, part);
            session_send((struct packet){PACKET_WRITE, .span = part}, bytes, part.size);
        }
        inspect(bytes, part.size);
    }
}

static bool is_small(const struct region *region)
{
    return region->span.size <= SMALL_RANGE_BYTES;
}

static ptrdiff_t baseline_distance;
static atomic_bool difference_was_found;

static void compare_share(char *unused, const char *bytes, size_t size)
{
    (void)unused;
    if (!difference_was_found && memcmp(bytes, bytes + baseline_distance, size) != 0)
        difference_was_found = true;
}

// With several threads, since this delays every launch and every reply.
static bool differs(const struct region *region, struct span part)
{
    part = span_intersection(part, region->used);
    baseline_distance = region->baseline - region->bytes;
    difference_was_found = false;
    if (part.size)
        pool_read(compare_share, region_at(region, part.start), part.size);
    return difference_was_found;
}

// Room must have been awaited. Returns the piece that it took from the front of `part`.
static struct span publish_piece(const struct region *region, struct span part, bool forced)
{
    part.size = min_u64(part.size, PUBLISHED_PIECE_BYTES);
    size_t count =
        publisher_search(&publisher, region_replica(region), span_intersection(part, region->used),
                         is_small(region), forced);
    inspect((const uint8_t *)publisher.piece, count * sizeof *publisher.piece);
    return part;
}

void transfers_publish_whole(const struct range_index *index, struct span span)
{
    struct span part;
    struct span rest = span;
    for (const struct region *region;
         session_await_room() && (region = region_next(index, &rest, &part));)
        rest = span_after(span, publish_piece(region, part, true));
}

static bool search(bool in_small_regions)
{
    uint64_t changed_until = 0;
    struct span part;
    struct span rest = ALL_ADDRESSES;
    for (const struct region *region;
         session_await_room() && (region = region_next(&coherent_regions, &rest, &part));) {
        if (is_small(region) != in_small_regions)
            continue;
        part.size = min_u64(part.size, part.start < changed_until ? changed_until - part.start
                                                                  : LONG_WORK_BYTES);
        if (!in_small_regions)
            session_keep_alive();
        if (part.start < changed_until || differs(region, part)) {
            changed_until = span_end(part);
            part = publish_piece(region, part, false);
        }
        rest = span_after(ALL_ADDRESSES, part);
    }
    return changed_until;
}

bool transfers_search(void)
{
    bool any = search(true);
    return search(false) || any;
}

static bool finds_changes(bool in_small_regions)
{
    if (!publisher_poll_is_due(&publisher, in_small_regions))
        return false;
    bool found = false;
    struct span rest = ALL_ADDRESSES;
    struct span part;
    for (const struct region *at; !found && (at = region_next(&coherent_regions, &rest, &part));)
        found = is_small(at) == in_small_regions && differs(at, part);
    publisher_end_poll(&publisher, in_small_regions);
    return found;
}

bool transfers_poll(void)
{
    return coherent_regions.block_count && (finds_changes(true) || finds_changes(false));
}

// Takes the page faults and cache misses that storing the change would, and changes nothing.
static void touch(const struct region *region, const struct change *change)
{
    size_t offset = change->address - region->span.start;
    __atomic_fetch_or(region->bytes + offset, 0, __ATOMIC_RELAXED);
    if (region->baseline)
        __atomic_fetch_or(region->baseline + offset, 0, __ATOMIC_RELAXED);
}

// The last changes may be flags and their data. With their cache lines at hand, they are stored
// faster than a reader can get from one to another.
static bool receive_changes(const struct change *changes, size_t count, bool may_be_unmapped)
{
    for (size_t i = 0; i < count; i++) {
        const struct region *region = region_find(changes[i].address);
        if (!session_expect(changes[i].address % CHANGE_BYTES == 0 && (region || may_be_unmapped),
                            "a change"))
            return true;
        const uint8_t *block = region ? region_at(region, changes[i].address) : NULL;
        if (block && bulk_must_wait(block, CHANGE_BYTES))
            return false;
        if (block && i + PREFETCHED_CHANGES >= count)
            touch(region, &changes[i]);
    }
    for (size_t i = 0; i < count; i++) {
        struct change change = changes[i];
        const struct region *region = region_find(change.address);
        change.mask &= region ? change_mask_of(change.address, region->used) : 0;
        if (change.mask)
            change_apply(region_replica(region), &change);
    }
    return true;
}

bool transfers_receive(const struct packet *packet, size_t payload_size, bool may_be_unmapped)
{
    if (packet->kind == PACKET_CHANGES)
        return !session_expect(payload_size % sizeof(struct change) == 0, "a list of changes") ||
               receive_changes((const void *)packet->payload, payload_size / sizeof(struct change),
                               may_be_unmapped);
    struct span span = packet->span;
    if (!session_expect(span_is_sound(span) &&
                            (packet->kind != PACKET_WRITE || payload_size == span.size),
                        "a transfer's span"))
        return true;
    const struct region *region = region_find(span.start);
    bool is_mapped = region && span_intersection(span, region->used).size == span.size;
    uint8_t *bytes = is_mapped ? region_at(region, span.start) : NULL;
    if (bulk_must_wait(bytes, is_mapped ? span.size : 0))
        return false;
    if (!is_mapped) {
        if (session_expect(may_be_unmapped, "a transfer's address") && packet->kind == PACKET_BULK)
            bulk_discard(span.size);
        return true;
    }
    if (packet->kind == PACKET_WRITE)
        memcpy(bytes, packet->payload, span.size);
    else
        bulk_expect(bytes, span.size);
    if (region->baseline) { // the sender had yet to hear that it is exposed
        bulk_await_all();
        memcpy(region->baseline + (span.start - region->span.start),
               packet->kind == PACKET_WRITE ? packet->payload : bytes, span.size);
    }
    return true;
}
