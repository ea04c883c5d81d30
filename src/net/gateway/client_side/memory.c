#include "net/gateway/client_side/memory.h"

#include <stdlib.h>

#include "base/log.h"
#include "coherence/scan.h"
#include "net/gateway/client_side/early_uploads.h"
#include "net/gateway/common/bulk.h"
#include "net/gateway/common/session.h"
#include "net/gateway/common/transfers.h"
#include "os/copy_pool.h"

#define HELD_FENCE_LIMIT 64

// A download that has not arrived, or an upload whose turn has not come.
struct pending {
    struct pending *next;
    struct memory_command command;
};

struct queue {
    struct pending *oldest;
    struct pending **end;
};

// It waits here for the downloads before it, so that those behind it can land meanwhile.
struct held_fence {
    uint64_t fence;
    uint32_t value;
    uint64_t last_bulk;
};

static struct held_fence held_fences[HELD_FENCE_LIMIT]; // a ring
static size_t fences_received, fences_passed;
static struct queue downloads = {NULL, &downloads.oldest};
static struct queue late_uploads = {NULL, &late_uploads.oldest};
static struct queue due_uploads = {NULL, &due_uploads.oldest};
static struct remote_page *page;
static struct span copy_only_hull; // covers every region that a pointer would expose
static bool hull_is_stale;
static atomic_bool hull_was_named;
static bool exposures_are_due;
static bool recheck_is_due;

static void enqueue(struct queue *queue, struct memory_command command)
{
    struct pending *pending = malloc(sizeof *pending);
    if (!pending) {
        session_fail("the gateway ran out of memory");
        return;
    }
    *pending = (struct pending){.command = command};
    *queue->end = pending;
    queue->end = &pending->next;
}

static struct memory_command dequeue(struct queue *queue, struct pending **link)
{
    struct pending *pending = *link;
    struct memory_command command = pending->command;
    if (!(*link = pending->next))
        queue->end = link;
    free(pending);
    return command;
}

static void ask_to_expose(struct region *region)
{
    if (region->alias || !region->baseline)
        region->to_expose = exposures_are_due = true;
}

static void refresh_hull(void)
{
    struct span part;
    struct span rest = ALL_ADDRESSES;
    copy_only_hull = (struct span){0};
    for (const struct region *at; (at = region_next(&regions, &rest, &part));)
        if (at->alias)
            copy_only_hull = span_union(copy_only_hull, at->used);
    hull_is_stale = false;
}

static void look_for_hull(char *unused, const char *bytes, size_t size)
{
    (void)unused;
    uint64_t address;
    if (scan_for_address(bytes, size, 0, copy_only_hull, &address) < size)
        hull_was_named = true;
}

// The bytes are sifted first, by several threads.
static void expose_what_is_named(const void *bytes, size_t size)
{
    if (hull_is_stale)
        refresh_hull();
    hull_was_named = false;
    if (copy_only_hull.size)
        pool_read(look_for_hull, bytes, size);
    uint64_t address;
    for (size_t at = 0; hull_was_named &&
                        (at = scan_for_address(bytes, size, at, copy_only_hull, &address)) < size;
         at += sizeof address) {
        struct region *named = region_find(address);
        if (named && named->alias && !named->to_expose && span_holds(named->used, address)) {
            log_debug("byte %zu of %zu that are sent points into host memory", at, size);
            page->has_coherent_memory = true;
            ask_to_expose(named);
        }
    }
}

// Cuts the next stretch that no pending download will overwrite off the front of `rest`. The
// server's side has, or is about to have, the newer bytes for the others.
static bool next_current_part(struct span *rest, struct span *part)
{
    while (rest->size) {
        uint64_t end = span_end(*rest);
        uint64_t skip_to = rest->start;
        for (const struct pending *at = downloads.oldest; at; at = at->next) {
            if (at->command.span.start <= rest->start)
                skip_to = max_u64(skip_to, span_end(at->command.span));
            else
                end = min_u64(end, at->command.span.start);
        }
        bool is_current = skip_to == rest->start;
        *part = (struct span){rest->start,
                              (is_current ? end : min_u64(skip_to, span_end(*rest))) - rest->start};
        *rest = span_after(*rest, *part);
        if (is_current)
            return true;
    }
    return false;
}

static void expose(struct region *region)
{
    struct exposure exposure = {region->alias, region->used.start};
    struct span rest =
        region->baseline ? (struct span){0} : span_intersection(region->copied, region->span);
    log_debug("%zu bytes of host memory are exposed", (size_t)region->used.size);
    region->to_expose = false;
    region->alias = 0;
    hull_is_stale = true;
    bulk_await_all();
    region_expose(region);
    session_send((struct packet){PACKET_EXPOSE, 0, region->span.start, rest}, &exposure,
                 sizeof exposure);
    for (struct span part; next_current_part(&rest, &part);)
        transfers_publish_whole(&coherent_regions, part);
}

// A flag may release a kernel that follows a new pointer, or an upload that was sent early; so both
// are seen to before the flags go. Exposing one region may show the address of another.
static bool publish(void)
{
    bool any = exposures_are_due;
    for (bool again = true; again && !session_is_over();) {
        struct span part;
        struct span rest = exposures_are_due ? ALL_ADDRESSES : (struct span){0};
        exposures_are_due = false;
        for (struct region *at; (at = region_next(&regions, &rest, &part));)
            if (at->to_expose)
                expose(at);
        any |= transfers_search();
        again = publisher_wants_pass(&publisher) || exposures_are_due;
        if (!again && (any || recheck_is_due))
            early_uploads_recheck();
        again |= exposures_are_due;
    }
    recheck_is_due = false;
    publisher_flush(&publisher);
    return any;
}

static void mark(const struct memory_command *command)
{
    struct span part;
    struct span rest = command->span;
    for (struct region *at; (at = region_next(&regions, &rest, &part));) {
        bool sets_alias = command->kind == COMMAND_COPY_ONLY;
        if (!sets_alias && command->kind != COMMAND_EXPOSE) {
            at->copied = span_union(at->copied, part);
            continue;
        }
        at->used = at->alias || at->baseline || at->to_expose ? span_union(at->used, part) : part;
        at->alias = sets_alias ? command->argument : at->alias;
        hull_is_stale = true;
        if (!sets_alias || (at->alias && at->baseline))
            ask_to_expose(at);
    }
}

static void release(const struct memory_command *command)
{
    if (exposures_are_due)
        publish();
    if (command->argument)
        session_send((struct packet){PACKET_RELEASE, command->value, command->argument}, NULL, 0);
}

static void upload_now(const struct memory_command *command)
{
    struct span rest = command->span;
    for (struct span part; next_current_part(&rest, &part);)
        transfers_send_plain(part, command->argument);
    release(command);
}

static void forget_those_in(struct queue *queue, struct span pages)
{
    for (struct pending **link = &queue->oldest; *link;) {
        const struct memory_command *command = &(*link)->command;
        if (span_holds(pages, command->argument) ||
            (queue == &downloads && span_holds(pages, command->span.start)))
            dequeue(queue, link);
        else
            link = &(*link)->next;
    }
}

void client_memory_start(struct remote_page *clients_page)
{
    page = clients_page;
    transfers_inspect = expose_what_is_named;
}

void client_memory_obey(const struct memory_command *command, int file)
{
    struct packet packet = {0, command->value, command->argument, command->span};
    if (command->kind >= COMMAND_COPY_ONLY && command->kind != COMMAND_FLAG)
        mark(command);
    switch (command->kind) {
    case COMMAND_MAP:
        if (!region_add(command->span, file, (uint64_t)command->value * PAGE_BYTES))
            session_fail("the gateway cannot map %zu MiB of host memory: %m",
                         (size_t)command->span.size / MIB);
        packet.kind = PACKET_MAP;
        break;
    case COMMAND_UNMAP:
        regions_remove(command->span);
        forget_those_in(&downloads, command->span);
        forget_those_in(&late_uploads, command->span);
        page->early_bytes_retired += early_uploads_retire(command->span);
        packet.kind = PACKET_UNMAP;
        break;
    case COMMAND_FLAG:
        publisher_note_flags(&publisher, command->span, RANK_STREAM_FLAG);
        packet.kind = PACKET_FLAG;
        break;
    case COMMAND_UPLOAD:
        upload_now(command);
        return;
    case COMMAND_LATE_UPLOAD:
        enqueue(&late_uploads, *command);
        packet = (struct packet){PACKET_WATCH, command->value - 1, command->argument};
        break;
    case COMMAND_EARLY_UPLOAD:
        early_upload_add(command);
        packet = (struct packet){PACKET_WATCH, command->value, command->argument};
        break;
    case COMMAND_DOWNLOAD:
        if (command->span.size)
            enqueue(&downloads, *command);
        packet.kind = PACKET_WATCH;
        break;
    case COMMAND_RECHECK:
        recheck_is_due = true;
        return;
    default:
        page->has_coherent_memory |= command->kind == COMMAND_EXPOSE && command->value;
        if (exposures_are_due)
            publish();
        return;
    }
    session_send(packet, NULL, 0);
}

bool client_memory_send(bool starts_work)
{
    bool any = due_uploads.oldest;
    // Earlier downloads have arrived by now, and later ones cannot start.
    while (due_uploads.oldest) {
        struct memory_command command = dequeue(&due_uploads, &due_uploads.oldest);
        transfers_send_plain(command.span, true);
        publish();
        release(&command);
    }
    if (starts_work || recheck_is_due || transfers_poll())
        any |= publish();
    unmap_what_is_due();
    return any;
}

static struct pending **find_fence(struct queue *queue, uint64_t fence, uint32_t value)
{
    struct pending **link = &queue->oldest;
    while (*link && ((*link)->command.argument != fence || (*link)->command.value != value))
        link = &(*link)->next;
    return link;
}

static void pass_on(const struct held_fence *held)
{
    struct pending **link = find_fence(&downloads, held->fence, held->value);
    if (*link)
        dequeue(&downloads, link);
    else if (*(link = find_fence(&late_uploads, held->fence, held->value + 1)))
        enqueue(&due_uploads, dequeue(&late_uploads, link));
    page->early_bytes_retired += early_uploads_retire((struct span){held->fence, 1});
    _Atomic uint32_t *word = region_fence(held->fence);
    if (word)
        *word = held->value;
}

bool client_memory_catch_up(void)
{
    for (; fences_passed < fences_received; fences_passed++) {
        const struct held_fence *oldest = &held_fences[fences_passed % HELD_FENCE_LIMIT];
        if (!bulk_has_landed(oldest->last_bulk))
            return false;
        pass_on(oldest);
    }
    return bulk_has_landed(bulk_last_expected());
}

static bool receive_fence(const struct packet *packet)
{
    client_memory_catch_up();
    if (fences_received - fences_passed == HELD_FENCE_LIMIT)
        return false;
    held_fences[fences_received++ % HELD_FENCE_LIMIT] =
        (struct held_fence){packet->argument, packet->number, bulk_last_expected()};
    client_memory_catch_up();
    return true;
}

// A program that polls for a small download may write there again before the fence has come.
static void note_arrival(struct span span, const struct change *change)
{
    for (struct pending **link = &downloads.oldest; *link; link = &(*link)->next) {
        struct span wanted = (*link)->command.span;
        struct span last_byte = {span_end(wanted) - 1, 1};
        if (change ? wanted.size <= CHANGE_BYTES &&
                         change->mask & change_mask_of(change->address, last_byte)
                   : wanted.start == span.start && wanted.size == span.size) {
            dequeue(&downloads, link);
            return;
        }
    }
}

bool client_memory_receive(const struct packet *packet, size_t payload_size)
{
    if (!session_expect(page, "memory before the welcome"))
        return true;
    if (packet->kind == PACKET_FENCE)
        return receive_fence(packet);
    if (!transfers_receive(packet, payload_size, true))
        return false;
    if (session_is_over())
        return true;
    early_uploads_note_arrival(packet, payload_size);
    if (packet->kind == PACKET_WRITE)
        note_arrival(packet->span, NULL);
    const struct change *changes = (const void *)packet->payload;
    for (size_t i = 0; packet->kind == PACKET_CHANGES && i < payload_size / sizeof *changes; i++) {
        const struct region *region = downloads.oldest ? region_find(changes[i].address) : NULL;
        if (region && !region->baseline)
            note_arrival(packet->span, &changes[i]);
    }
    return true;
}
