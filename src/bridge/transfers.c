#include "bridge/transfers.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "bridge/session.h"
#include "mirror/changes.h"
#include "wire/copy_pool.h"
#include "wire/notes.h"

#define SMALLEST_BULK (128 * KIB)
#define LANDING_LIMIT 64

// Pages that wait to be unmapped.
struct leftover {
    struct leftover *next;
    void *pages;
    size_t size;
    uint64_t sent;
    uint64_t expected;
};

// How often one class of exposed regions is compared with its twins.
struct look {
    bool small;
    int64_t shortest_pause_ns;
    int64_t pauses_per_look; // how many times as long as a look the pause after it is
    int64_t due;
};

void (*transfers_inspect)(const void *bytes, size_t size);

static uint64_t last_sent;
static uint64_t last_expected;
static struct span landings[LANDING_LIMIT]; // of the latest expected transfers, by their number
static struct leftover *leftovers;

void bulk_send(const void *bytes, size_t size)
{
    last_sent = link_send_bulk(session_link, bytes, size);
}

uint64_t bulk_expect(void *bytes, size_t size)
{
    last_expected = link_expect_bulk(session_link, bytes, size);
    landings[last_expected % LANDING_LIMIT] = (struct span){(uintptr_t)bytes, size};
    return last_expected;
}

uint64_t bulk_last_expected(void)
{
    return last_expected;
}

bool bulk_has_landed(uint64_t number)
{
    return link_bulk_received(session_link) >= number;
}

bool bulk_must_wait(const void *bytes, size_t size)
{
    uint64_t landed = link_bulk_received(session_link);
    bool waits = last_expected - landed >= LANDING_LIMIT;
    for (uint64_t number = landed + 1; !waits && number <= last_expected; number++) {
        struct span other = landings[number % LANDING_LIMIT];
        waits = other.start < (uintptr_t)bytes + size && (uintptr_t)bytes < span_end(other);
    }
    return waits;
}

void bulk_await_all(void)
{
    while (!bulk_has_landed(last_expected) && !link_failure(session_link))
        link_advance(session_link, NULL, 0, NS_PER_MS);
}

void unmap_what_is_due(void)
{
    for (struct leftover **link = &leftovers, *at; (at = *link);) {
        if (link_bulk_sent(session_link) < at->sent || !bulk_has_landed(at->expected)) {
            link = &at->next;
            continue;
        }
        *link = at->next;
        munmap(at->pages, at->size);
        free(at);
    }
}

// Without memory for the record the pages stay, which is safe.
void unmap_after_bulk(void *pages, size_t size)
{
    struct leftover *leftover = malloc(sizeof *leftover);
    if (leftover) {
        *leftover = (struct leftover){leftovers, pages, size, last_sent, last_expected};
        leftovers = leftover;
    }
    unmap_what_is_due();
}

static void inspect(const uint8_t *bytes, size_t size)
{
    for (size_t at = 0; transfers_inspect && at < size; at += LONG_WORK_BYTES) {
        if (size > LONG_WORK_BYTES)
            session_breathe();
        transfers_inspect(bytes + at, smaller(LONG_WORK_BYTES, size - at));
    }
}

void transfers_send_hidden(struct span span, bool in_bulk)
{
    struct span part;
    for (const struct region *region;
         session_await_room() && (region = region_first(&regions, span, &part));
         span = span_after(span, part)) {
        const uint8_t *bytes = region_at(region, part.start);
        if (region->twin)
            continue;
        if (in_bulk && part.size >= SMALLEST_BULK) {
            session_send((struct parcel){PARCEL_BULK, .span = part}, NULL, 0);
            bulk_send(bytes, part.size);
            session_breathe();
        } else {
            part.size = smaller(part.size, PARCEL_PAYLOAD_BYTES);
            session_send((struct parcel){PARCEL_WRITE, .span = part}, bytes, part.size);
        }
        inspect(bytes, part.size);
    }
}

static bool is_small(const struct region *region)
{
    return region->span.size <= POLLED_REGION_BYTES;
}

static ptrdiff_t twin_distance;
static atomic_bool difference_was_found;

static void compare_share(char *unused, const char *bytes, size_t size)
{
    (void)unused;
    if (!difference_was_found && memcmp(bytes, bytes + twin_distance, size) != 0)
        difference_was_found = true;
}

// With several threads, since this delays every launch and every reply.
static bool differs(const struct region *region, struct span part)
{
    twin_distance = region->twin - region->bytes;
    difference_was_found = false;
    pool_read(compare_share, region_at(region, part.start), part.size);
    return difference_was_found;
}

// Room must have been awaited.
static bool send_piece(const struct region *region, struct span piece, bool forced)
{
    struct span blocks = pages_of(piece.start, piece.size);
    size_t offset = blocks.start - region->span.start;
    struct span bytes = {piece.start - blocks.start, piece.size};
    if (!forced && !changes_exist(region->bytes + offset, region->twin + offset, bytes))
        return false;
    struct change *changes = session_compose((struct parcel){PARCEL_CHANGES, .span = blocks},
                                             blocks.size / CHANGE_BYTES * sizeof *changes);
    size_t size = sizeof *changes * changes_collect(region->bytes + offset, region->twin + offset,
                                                    bytes, forced, changes);
    if (transfers_inspect)
        transfers_inspect(changes, size);
    session_commit(size);
    return true;
}

enum choice {
    ALL_BYTES,
    CHANGES_IF_SMALL,
    CHANGES_IF_LARGE
};

static bool send_exposed(struct span span, enum choice choice)
{
    uint64_t changed_until = 0;
    bool any = false;
    struct span part;
    for (const struct region *region;
         session_await_room() && (region = region_first(&exposed_regions, span, &part));
         span = span_after(span, part)) {
        if (choice != ALL_BYTES && is_small(region) != (choice == CHANGES_IF_SMALL))
            continue;
        if (choice == CHANGES_IF_LARGE && part.start >= changed_until) {
            session_breathe();
            part.size = smaller(part.size, LONG_WORK_BYTES);
            if (!differs(region, part))
                continue;
            changed_until = span_end(part);
        }
        part.size = smaller(part.size, PARCEL_PAYLOAD_BYTES);
        any |= send_piece(region, part, choice == ALL_BYTES);
    }
    return any;
}

void transfers_send_exposed(struct span span)
{
    send_exposed(span, ALL_BYTES);
}

bool transfers_send_changes(void)
{
    bool any = send_exposed(ALL_ADDRESSES, CHANGES_IF_LARGE);
    return send_exposed(ALL_ADDRESSES, CHANGES_IF_SMALL) || any;
}

static bool finds_changes(struct look *look)
{
    int64_t began = clock_ns();
    if (began < look->due)
        return false;
    bool found = false;
    struct span rest = ALL_ADDRESSES;
    struct span part;
    for (const struct region *at; !found && (at = region_first(&exposed_regions, rest, &part));
         rest = span_after(rest, part))
        found = is_small(at) == look->small && differs(at, part);
    int64_t now = clock_ns();
    look->due =
        now + (int64_t)larger(look->shortest_pause_ns, look->pauses_per_look * (now - began));
    return found;
}

bool transfers_poll(void)
{
    static struct look small = {true, 10 * NS_PER_US, 4, 0};
    static struct look large = {false, 250 * NS_PER_MS, 100, 0};
    return exposed_regions.block_count && (finds_changes(&small) || finds_changes(&large));
}

static void apply_changes(const struct region *region, const struct parcel *parcel, size_t size)
{
    const struct change *changes = (const void *)parcel->payload;
    size_t offset = parcel->span.start - region->span.start;
    if (!session_expect(size % sizeof *changes == 0 && offset % PAGE_BYTES == 0,
                        "a list of changes"))
        return;
    for (size_t i = 0; i < size / sizeof *changes; i++)
        if (session_expect(changes[i].block < parcel->span.size / CHANGE_BYTES, "a change"))
            change_apply(region->bytes + offset, region->twin + offset, &changes[i]);
}

// Word by word where it can, since the program may be polling one.
static void store(uint8_t *to, const uint8_t *from, size_t size)
{
    if (size > CACHE_LINE || ((uintptr_t)to | size) % sizeof(uint32_t)) {
        memcpy(to, from, size);
        return;
    }
    for (size_t at = 0, step; at < size; at += step) {
        bool wide = (uintptr_t)(to + at) % sizeof(uint64_t) == 0 && size - at >= sizeof(uint64_t);
        uint64_t word = 0;
        memcpy(&word, from + at, step = wide ? sizeof(uint64_t) : sizeof(uint32_t));
        if (wide)
            __atomic_store_n((uint64_t *)(to + at), word, __ATOMIC_RELEASE);
        else
            __atomic_store_n((uint32_t *)(to + at), (uint32_t)word, __ATOMIC_RELEASE);
    }
}

// The near side may have unmapped the memory meanwhile, and the bytes must still be taken in.
static void discard_bulk(size_t size)
{
    void *sink = mmap(NULL, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (session_expect(sink != MAP_FAILED, "a transfer's size")) {
        bulk_expect(sink, size);
        unmap_after_bulk(sink, size);
    }
}

bool transfers_receive(const struct parcel *parcel, size_t payload_size, bool may_be_unmapped)
{
    struct span span = parcel->span;
    struct span part = {0};
    if (!session_expect(span_is_sound(span) &&
                            (parcel->kind != PARCEL_WRITE || payload_size == span.size),
                        "a transfer's span"))
        return true;
    const struct region *region = region_first(&regions, span, &part);
    bool is_mapped =
        region && part.size == span.size && (region->twin || parcel->kind != PARCEL_CHANGES);
    uint8_t *bytes = is_mapped ? region_at(region, span.start) : NULL;
    if (bulk_must_wait(bytes, is_mapped ? span.size : 0))
        return false;
    if (!is_mapped) {
        if (session_expect(may_be_unmapped, "a transfer's address") && parcel->kind == PARCEL_BULK)
            discard_bulk(span.size);
        return true;
    }
    if (parcel->kind == PARCEL_CHANGES) {
        apply_changes(region, parcel, payload_size);
        return true;
    }
    if (parcel->kind == PARCEL_WRITE)
        store(bytes, parcel->payload, span.size);
    else
        bulk_expect(bytes, span.size);
    if (region->twin) { // the sender had yet to hear that it is exposed
        bulk_await_all();
        memcpy(region->twin + (span.start - region->span.start),
               parcel->kind == PARCEL_WRITE ? parcel->payload : bytes, span.size);
    }
    return true;
}
