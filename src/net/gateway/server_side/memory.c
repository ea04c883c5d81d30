#include "net/gateway/server_side/memory.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "net/gateway/common/bulk.h"
#include "net/gateway/common/session.h"
#include "net/gateway/common/transfers.h"
#include "net/gateway/server_side/exposures.h"
#include "os/copy_pool.h"
#include "os/shared_file.h"
#include "protocol/host_usage.h"
#include "protocol/layout.h"

#define POPULATED_AT_ONCE (64 * MIB)
#define PENDING_FENCE_LIMIT (1 << 20) // sixteen contexts with every fence in use

// What is to be done about a fence.
struct pending_fence {
    struct pending_fence *next;
    uint64_t fence;
    _Atomic uint32_t *word;
    uint32_t value;
    bool was_copy_only;
    struct span download;
    uint64_t last_bulk; // that must land before a release
};

// The newest first.
static struct pending_fence *watches;
static struct pending_fence *releases;
static size_t pending_count;
static void (*tell_worker)(enum control_kind kind, uint64_t number, int file);

void server_memory_start(void (*tell)(enum control_kind kind, uint64_t number, int file))
{
    tell_worker = tell;
    exposures_start(tell);
}

// Returns the file for the worker, or -1 if there is no memory for it.
static int map(struct span pages)
{
    if (pages.size > USER_ADDRESS_LIMIT || host_lack_for(pages.size))
        return -1;
    int file = shared_file_create("culvert-host", pages.size);
    const struct region *region = file < 0 ? NULL : region_add(pages, file, 0);
    if (!region && file >= 0)
        close(file);
    // Huge pages are several times quicker to pin and to fill.
    for (size_t at = 0; region && at < pages.size; at += POPULATED_AT_ONCE) {
        pool_populate(region->bytes + at, min_u64(POPULATED_AT_ONCE, pages.size - at));
        session_keep_alive();
    }
    return region ? file : -1;
}

static void drop(struct pending_fence **link)
{
    struct pending_fence *pending = *link;
    *link = pending->next;
    pending_count--;
    free(pending);
}

static void drop_those_in(struct pending_fence **link, struct span pages)
{
    while (*link) {
        if ((*link)->fence - pages.start < pages.size)
            drop(link);
        else
            link = &(*link)->next;
    }
}

static bool has_copy_only_part(struct span span)
{
    struct span part;
    for (const struct region *at; (at = region_next(&regions, &span, &part));)
        if (!at->baseline)
            return true;
    return false;
}

static void add_pending(struct pending_fence **list, const struct packet *packet)
{
    _Atomic uint32_t *word = region_fence(packet->argument);
    struct pending_fence *pending =
        word && session_expect(pending_count < PENDING_FENCE_LIMIT, "too many fences")
            ? malloc(sizeof *pending)
            : NULL;
    if (word && !pending)
        session_fail("the server's gateway ran out of memory");
    if (!pending)
        return;
    *pending = (struct pending_fence){
        *list,        packet->argument,    word, packet->number, has_copy_only_part(packet->span),
        packet->span, bulk_last_expected()};
    *list = pending;
    pending_count++;
}

static bool expose(const struct packet *packet, size_t payload_size)
{
    const struct exposure *exposure = (const void *)packet->payload;
    struct region *region = region_find(packet->argument);
    if (!session_expect(region && payload_size == sizeof *exposure, "an exposure"))
        return true;
    if (bulk_must_wait(region->bytes, region->span.size))
        return false;
    region->copied = packet->span;
    region_expose(region);
    return !exposure->alias || exposure_request(*exposure, region->span.size);
}

// Whatever is this small may be a flag.
static void note_if_flag(struct span bytes, enum rank rank)
{
    if (bytes.size <= CHANGE_BYTES && span_is_sound(bytes) && region_find(bytes.start) &&
        bytes.start < USER_ADDRESS_LIMIT)
        publisher_note_flags(&publisher, bytes, rank);
}

bool server_memory_receive(const struct packet *packet, size_t payload_size)
{
    switch (packet->kind) {
    case PACKET_MAP:
        tell_worker(CONTROL_FILE, packet->argument, map(packet->span));
        return true;
    case PACKET_FLAG:
        note_if_flag(packet->span, RANK_STREAM_FLAG);
        return true;
    case PACKET_UNMAP:
        drop_those_in(&watches, packet->span);
        drop_those_in(&releases, packet->span);
        regions_remove(packet->span);
        return true;
    case PACKET_EXPOSE:
        return expose(packet, payload_size);
    case PACKET_WATCH:
        note_if_flag(packet->span, RANK_SMALL_DOWNLOAD);
        add_pending(&watches, packet);
        return true;
    case PACKET_RELEASE:
        add_pending(&releases, packet);
        return true;
    default:
        return transfers_receive(packet, payload_size, false);
    }
}

static bool has_fired(const struct pending_fence *watch)
{
    return (int32_t)(*watch->word - watch->value) >= 0;
}

static bool try_release(const struct pending_fence *release)
{
    bool landed = bulk_has_landed(release->last_bulk);
    if (landed)
        *release->word = release->value;
    return landed;
}

// Returns them oldest first. They are tested newest first, so whatever came before one that is due
// in its stream is found due too.
static struct pending_fence *take_due(struct pending_fence **link,
                                      bool (*is_due)(const struct pending_fence *))
{
    struct pending_fence *due = NULL;
    for (struct pending_fence *at; (at = *link);) {
        if (!is_due(at)) {
            link = &at->next;
            continue;
        }
        *link = at->next;
        at->next = due;
        due = at;
    }
    return due;
}

static void announce(struct pending_fence *done)
{
    for (; done; drop(&done))
        session_send((struct packet){PACKET_FENCE, done->value, done->fence}, NULL, 0);
}

// If it has been exposed since, the client's side has left these bytes out of its baseline.
static void send_download(struct span bytes)
{
    if (bytes.size > CHANGE_BYTES)
        transfers_send_plain(bytes, true);
    transfers_publish_whole(bytes.size > CHANGE_BYTES ? &coherent_regions : &regions, bytes);
}

// A flag that a pass finds may follow a download, and a download may follow any change.
bool server_memory_send(bool reports_work)
{
    exposures_collect();
    struct pending_fence *released = take_due(&releases, try_release);
    announce(released);
    bool changed = !reports_work && transfers_poll();
    struct pending_fence *fired = NULL;
    struct pending_fence **end = &fired;
    do {
        for (*end = take_due(&watches, has_fired); *end; end = &(*end)->next)
            if ((*end)->was_copy_only)
                send_download((*end)->download);
        if (reports_work || changed || fired)
            transfers_search();
    } while (publisher_wants_pass(&publisher));
    publisher_flush(&publisher);
    bool any = released || changed || fired;
    announce(fired);
    if (watches)
        session_look_again_soon();
    unmap_what_is_due();
    return any;
}
