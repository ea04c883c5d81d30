#include "bridge/near_memory.h"

#include <stdlib.h>

#include "base/log.h"
#include "bridge/session.h"
#include "bridge/transfers.h"
#include "wire/copy_pool.h"

#define PREFETCH_BYTES (2 * KIB)
#define HELD_FENCE_LIMIT 64

// A download that has not arrived, or an upload whose turn has not come.
struct pending {
    struct pending *next;
    struct note note;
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
static struct span hidden_hull; // covers every region that could yet be exposed
static bool hull_is_stale;
static atomic_bool hull_was_named;
static bool exposures_are_due;

static void enqueue(struct queue *queue, struct note note)
{
    struct pending *pending = malloc(sizeof *pending);
    if (!pending) {
        session_fail("the gateway ran out of memory");
        return;
    }
    *pending = (struct pending){.note = note};
    *queue->end = pending;
    queue->end = &pending->next;
}

static struct note dequeue(struct queue *queue, struct pending **link)
{
    struct pending *pending = *link;
    struct note note = pending->note;
    if (!(*link = pending->next))
        queue->end = link;
    free(pending);
    return note;
}

static bool may_be_exposed(const struct region *region)
{
    return region && !region->twin && !region->sealed && !region->to_expose;
}

static void ask_to_expose(struct region *region)
{
    if (may_be_exposed(region))
        region->to_expose = exposures_are_due = hull_is_stale = true;
}

static struct span hull_of_hidden(void)
{
    struct span part;
    struct span rest = ALL_ADDRESSES;
    if (hull_is_stale)
        hidden_hull = (struct span){0};
    for (const struct region *at; hull_is_stale && (at = region_first(&regions, rest, &part));
         rest = span_after(rest, part))
        if (may_be_exposed(at))
            hidden_hull = span_union(hidden_hull, part);
    hull_is_stale = false;
    return hidden_hull;
}

// Words are counted from the start of the bytes, which is where an aligned pointer would be.
static uint64_t word_at(const char *bytes)
{
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

static void look_for_hull(char *unused, const char *bytes, size_t size)
{
    (void)unused;
    const struct span hull = hidden_hull;
    bool found = false;
    size_t at = 0;
    for (; at + CACHE_LINE <= size; at += CACHE_LINE) {
        __builtin_prefetch(bytes + at + PREFETCH_BYTES);
#pragma GCC unroll 8
        for (size_t i = 0; i < CACHE_LINE; i += sizeof(uint64_t))
            found |= span_holds(hull, word_at(bytes + at + i));
    }
    for (; at + sizeof(uint64_t) <= size; at += sizeof(uint64_t))
        found |= span_holds(hull, word_at(bytes + at));
    if (found)
        hull_was_named = true;
}

// Hardly any bytes hold such an address, so they are sifted first, by several threads.
static void expose_what_is_named(const void *bytes, size_t size)
{
    const struct span hull = hull_of_hidden();
    hull_was_named = false;
    if (hull.size)
        pool_read(look_for_hull, bytes, size);
    for (size_t at = 0; hull_was_named && at + sizeof(uint64_t) <= size; at += sizeof(uint64_t)) {
        uint64_t word = word_at((const char *)bytes + at);
        struct region *named =
            span_holds(hull, word) ? (struct region *)range_index_find(&regions, word) : NULL;
        if (may_be_exposed(named))
            log_debug("byte %zu of %zu that are sent points into host memory", at, size);
        ask_to_expose(named);
    }
}

// Cuts the next stretch that no pending download will overwrite off the front of `rest`. The far
// side has, or is about to have, the newer bytes for the others.
static bool next_current_part(struct span *rest, struct span *part)
{
    while (rest->size) {
        uint64_t end = span_end(*rest);
        uint64_t skip_to = rest->start;
        for (const struct pending *at = downloads.oldest; at; at = at->next) {
            if (at->note.span.start <= rest->start)
                skip_to = larger(skip_to, span_end(at->note.span));
            else
                end = smaller(end, at->note.span.start);
        }
        bool is_current = skip_to == rest->start;
        *part = (struct span){rest->start,
                              (is_current ? end : smaller(skip_to, span_end(*rest))) - rest->start};
        *rest = span_after(*rest, *part);
        if (is_current)
            return true;
    }
    return false;
}

static void expose(struct region *region)
{
    struct span rest = span_intersection(region->copied, region->span);
    region->to_expose = false;
    log_debug("%zu bytes of host memory are exposed", (size_t)region->span.size);
    bulk_await_all();
    region_expose(region);
    session_send((struct parcel){PARCEL_EXPOSE, 0, region->span.start, rest}, NULL, 0);
    for (struct span part; next_current_part(&rest, &part);)
        transfers_send_exposed(part);
}

// Exposing one region may show the address of another.
static bool expose_all_that_are_due(void)
{
    bool any = exposures_are_due;
    while (exposures_are_due && !session_is_over()) {
        exposures_are_due = false;
        struct span part;
        struct span rest = ALL_ADDRESSES;
        for (struct region *at; (at = region_first(&regions, rest, &part));
             rest = span_after(rest, part))
            if (at->to_expose)
                expose(at);
        transfers_send_changes();
    }
    return any;
}

static void mark(const struct note *note)
{
    struct span part;
    struct span rest = note->span;
    for (struct region *at; (at = region_first(&regions, rest, &part));
         rest = span_after(rest, part)) {
        if (note->kind == NOTE_EXPOSE)
            ask_to_expose(at);
        else if (note->kind == NOTE_SEAL)
            at->sealed = hull_is_stale = true;
        else
            at->copied = span_union(at->copied, part);
    }
}

static void release(const struct note *note)
{
    expose_all_that_are_due();
    if (note->token)
        session_send((struct parcel){PARCEL_RELEASE, note->value, note->token}, NULL, 0);
}

static void upload_now(const struct note *note)
{
    struct span rest = note->span;
    for (struct span part; next_current_part(&rest, &part);)
        transfers_send_hidden(part, note->token);
    release(note);
}

static void forget_those_in(struct queue *queue, struct span pages)
{
    for (struct pending **link = &queue->oldest; *link;) {
        const struct note *note = &(*link)->note;
        if (note->token - pages.start < pages.size ||
            (queue == &downloads && note->span.start - pages.start < pages.size))
            dequeue(queue, link);
        else
            link = &(*link)->next;
    }
}

static void map(const struct note *note, int file)
{
    transfers_inspect = expose_what_is_named;
    if (region_map(note->token, file, note->span))
        session_send((struct parcel){PARCEL_MAP, 0, note->token, note->span}, NULL, 0);
    else
        session_fail("the gateway cannot map %zu MiB of host memory: %m",
                     (size_t)note->span.size / MIB);
}

void near_memory_note(const struct note *note, int file)
{
    struct parcel parcel = {.number = note->value, .token = note->token, .span = note->span};
    if (note->kind >= NOTE_EXPOSE)
        mark(note);
    switch (note->kind) {
    case NOTE_MAP:
        map(note, file);
        return;
    case NOTE_PLACE:
        region_place(note->token, note->span.start);
        hull_is_stale = true;
        parcel.kind = PARCEL_PLACE;
        break;
    case NOTE_UNMAP:
        regions_remove(note->span);
        forget_those_in(&downloads, note->span);
        forget_those_in(&late_uploads, note->span);
        hull_is_stale = true;
        parcel.kind = PARCEL_UNMAP;
        break;
    case NOTE_UPLOAD:
        upload_now(note);
        return;
    case NOTE_LATE_UPLOAD:
        enqueue(&late_uploads, *note);
        parcel = (struct parcel){PARCEL_WATCH, note->value - 1, note->token};
        break;
    case NOTE_DOWNLOAD:
        if (note->span.size)
            enqueue(&downloads, *note);
        parcel.kind = PARCEL_WATCH;
        break;
    default:
        expose_all_that_are_due();
        return;
    }
    session_send(parcel, NULL, 0);
}

bool near_memory_send(bool starts_work)
{
    bool any = due_uploads.oldest;
    // Earlier downloads have arrived by now, and later ones cannot start.
    while (due_uploads.oldest) {
        struct note note = dequeue(&due_uploads, &due_uploads.oldest);
        transfers_send_hidden(note.span, true);
        transfers_send_changes();
        release(&note);
    }
    if (starts_work || transfers_poll())
        any |= transfers_send_changes();
    unmap_what_is_due();
    return expose_all_that_are_due() || any;
}

static struct pending **find_fence(struct queue *queue, uint64_t fence, uint32_t value)
{
    struct pending **link = &queue->oldest;
    while (*link && ((*link)->note.token != fence || (*link)->note.value != value))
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
    _Atomic uint32_t *word = region_fence(held->fence);
    if (word)
        *word = held->value;
}

bool near_memory_catch_up(void)
{
    for (; fences_passed < fences_received; fences_passed++) {
        const struct held_fence *oldest = &held_fences[fences_passed % HELD_FENCE_LIMIT];
        if (!bulk_has_landed(oldest->last_bulk))
            return false;
        pass_on(oldest);
    }
    return bulk_has_landed(bulk_last_expected());
}

static bool receive_fence(const struct parcel *parcel)
{
    near_memory_catch_up();
    if (fences_received - fences_passed == HELD_FENCE_LIMIT)
        return false;
    held_fences[fences_received++ % HELD_FENCE_LIMIT] =
        (struct held_fence){parcel->token, parcel->number, bulk_last_expected()};
    near_memory_catch_up();
    return true;
}

// A program that polls for a small download may write there again before the fence has come.
static void note_arrival(struct span span)
{
    struct pending **link = &downloads.oldest;
    while (*link && memcmp(&(*link)->note.span, &span, sizeof span) != 0)
        link = &(*link)->next;
    if (*link)
        dequeue(&downloads, link);
}

bool near_memory_receive(const struct parcel *parcel, size_t payload_size)
{
    if (parcel->kind == PARCEL_FENCE)
        return receive_fence(parcel);
    if (!transfers_receive(parcel, payload_size, true))
        return false;
    if (parcel->kind == PARCEL_WRITE)
        note_arrival(parcel->span);
    return true;
}
