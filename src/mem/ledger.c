#include "mem/ledger.h"

#include <stdlib.h>

#include "base/range_index.h"
#include "base/spans.h"
#include "mem/events.h"
#include "mem/read_lock.h"

enum origin {
    ANNOUNCED,  // a hook saw the allocation
    DISCOVERED, // a lookup found it
    // A stream frees it, unseen. Until the addresses are allocated again, only the driver can tell.
    FREED_IN_STREAM
};

struct record {
    struct span span;
    enum origin origin;
    CUcontext context;
    uint64_t serial;
    unsigned extra_opens;
    struct culvert_mem_info info; // has no size until the driver was asked
    uint64_t buffer_id;           // likewise
    struct record *next;          // in a release
};

struct ledger_generation ledger_generation = {1};

// Guards what follows. It is never held during a call of the driver or of a listener.
static struct read_lock lock = {.writer = PTHREAD_MUTEX_INITIALIZER};
static struct range_index records;
static struct release *releases;
static uint64_t serials;
static bool complete; // all registered memory has a record

static struct record *first_in(uint64_t start, uint64_t end)
{
    return (struct record *)range_index_first(&records, start, end);
}

static struct record *record_at(uint64_t address)
{
    return first_in(address, address + 1);
}

static struct record copy_of_first_in(uint64_t start, uint64_t end)
{
    atomic_uint *reader = read_begin(&lock);
    const struct record *found = first_in(start, end);
    struct record copy = found ? *found : (struct record){0};
    read_end(reader);
    return copy;
}

static bool is_being_released(struct span span)
{
    for (const struct release *at = releases; at; at = at->next)
        if (spans_overlap(at->span, span))
            return true;
    return false;
}

// NULL if it overlaps another record, or if memory ran out.
static struct record *add(struct span span, enum origin origin, CUcontext context)
{
    struct record *record = malloc(sizeof *record);
    if (!record)
        return NULL;
    *record = (struct record){span, origin, context, .serial = ++serials};
    if (range_index_add(&records, &record->span))
        return record;
    free(record);
    return NULL;
}

static void drop(struct record *record)
{
    range_index_remove(&records, &record->span);
    free(record);
}

// Unlocks after a change that can outdate answers.
static void publish(void)
{
    ledger_generation.value++;
    write_end(&lock);
}

// Registered memory can be part of a page, so a host answer extends to the page only if all such
// memory is on record.
static struct span host_span_around(uint64_t address)
{
    struct span page = {round_down(address, PAGE_BYTES), PAGE_BYTES};
    bool whole = complete && span_end(page) && !first_in(page.start, span_end(page));
    struct span span = whole ? page : (struct span){address, 1};
    return is_being_released(span) ? (struct span){0} : span;
}

static void answer_from(const struct record *record, uint64_t address, struct answer *answer)
{
    struct span extent = extent_of(&record->info);
    if (span_holds(extent, address) && !is_being_released(record->span)) {
        answer->info = record->info;
        answer->valid = span_intersection(record->span, extent);
    }
}

// `serial` is that of the record at the address before the driver was asked, or zero.
static void remember(uint64_t address, uint64_t serial, const struct description *described,
                     struct answer *answer)
{
    write_begin(&lock);
    struct record *record = record_at(address);
    struct span extent = extent_of(&described->info);
    if (record && (record->serial != serial || is_being_released(record->span)))
        record = NULL;
    else if (!record && answer->generation == ledger_generation.value && !is_being_released(extent))
        record = add(extent, DISCOVERED, described->context);
    if (record && record->origin != FREED_IN_STREAM) {
        record->info = described->info;
        record->buffer_id = described->buffer_id;
        answer_from(record, address, answer);
    }
    write_end(&lock);
}

static bool drop_if_same(const struct record *copy)
{
    write_begin(&lock);
    struct record *record = record_at(copy->span.start);
    bool same = record && record->serial == copy->serial;
    if (same)
        drop(record);
    publish();
    return same;
}

CUresult ledger_lookup(uint64_t address, struct answer *answer)
{
    struct record before = {0};
    struct span if_host = {0};
    atomic_uint *reader = read_begin(&lock);
    *answer = (struct answer){.generation = ledger_generation.value};
    const struct record *record = record_at(address);
    if (record)
        answer_from(record, address, answer);
    else
        if_host = host_span_around(address);
    if (record && !answer->valid.size)
        before = *record;
    read_end(reader);
    if (answer->valid.size)
        return CUDA_SUCCESS;

    struct description described;
    CUresult result = driver_describe(address, &described);
    if (result)
        return result;
    answer->info = described.info;
    if (described.info.type != CULVERT_MEM_HOST)
        remember(address, before.serial, &described, answer);
    else if (before.origin == FREED_IN_STREAM && before.context)
        drop_if_same(&before); // it was no pool's, so the addresses are the system's again
    else
        answer->valid = if_host;
    return CUDA_SUCCESS;
}

void ledger_set_complete(void)
{
    write_begin(&lock);
    complete = true;
    write_end(&lock);
}

void ledger_allocated(struct span span, CUcontext context)
{
    write_begin(&lock);
    for (struct record *old; (old = first_in(span.start, span_end(span)));) {
        struct record was = *old;
        drop(old);
        if (was.origin == FREED_IN_STREAM && was.span.start < span.start)
            add(span_between(was.span.start, span.start), was.origin, was.context);
        if (was.origin == FREED_IN_STREAM && span_end(span) < span_end(was.span))
            add(span_between(span_end(span), span_end(was.span)), was.origin, was.context);
    }
    if (!add(span, ANNOUNCED, context))
        complete = false;
    publish();
    events_send(CULVERT_MEM_ALLOCATED, span);
}

void ledger_imported(uint64_t address, CUcontext context)
{
    struct description described;
    if (driver_describe(address, &described) || !described.info.size) {
        ledger_revealed(address);
        return;
    }
    write_begin(&lock);
    struct record *record = record_at(address);
    bool is_open =
        record && record->origin == ANNOUNCED && record->buffer_id == described.buffer_id;
    if (is_open)
        record->extra_opens++;
    write_end(&lock);
    if (is_open)
        return;
    ledger_allocated(extent_of(&described.info), context);
    struct answer answer;
    ledger_lookup(address, &answer); // records the buffer id, by which the next open is known
}

void ledger_revealed(uint64_t address)
{
    struct answer answer;
    ledger_lookup(address, &answer);
    write_begin(&lock);
    publish();
}

bool ledger_stays_open(uint64_t address)
{
    write_begin(&lock);
    struct record *record = record_at(address);
    bool stays = record && record->span.start == address && record->extra_opens;
    if (stays)
        record->extra_opens--;
    write_end(&lock);
    return stays;
}

struct span ledger_extent(uint64_t address)
{
    struct record record = copy_of_first_in(address, address + 1);
    if (record.serial && record.origin != FREED_IN_STREAM)
        return record.span;
    struct answer answer;
    return ledger_lookup(address, &answer) ? (struct span){0} : extent_of(&answer.info);
}

// Takes out the records in the span: all of them, or else those that the context owns.
static void begin(struct release *release, struct span span, bool all, CUcontext context)
{
    write_begin(&lock);
    *release = (struct release){.span = span, .next = releases};
    releases = release;
    uint64_t from = span.start;
    for (struct record *at; (all || context) && (at = first_in(from, span_end(span)));) {
        from = span_end(at->span);
        if (all || (at->context == context && at->origin != FREED_IN_STREAM)) {
            range_index_remove(&records, &at->span);
            at->next = release->taken;
            release->taken = at;
        }
    }
    publish();
}

void ledger_begin_release(struct release *release, struct span span)
{
    begin(release, span, true, NULL);
    if (span.size)
        events_send(CULVERT_MEM_RELEASING, span);
}

void ledger_begin_context_release(struct release *release, CUcontext context)
{
    begin(release, ALL_ADDRESSES, false, context);
    for (const struct record *at = release->taken; at; at = at->next)
        events_send(CULVERT_MEM_RELEASING, at->span);
}

// A driver that cannot say is shutting down or has had a fault, and has freed nothing.
static bool is_gone(const struct record *record)
{
    struct description now;
    return !driver_describe(record->span.start, &now) &&
           (now.info.type == CULVERT_MEM_HOST ||
            (record->info.size && now.info.base == record->info.base &&
             now.buffer_id != record->buffer_id));
}

void ledger_recheck(bool thorough)
{
    for (struct record at = {0}; (at = copy_of_first_in(span_end(at.span), UINT64_MAX)).serial;) {
        bool trusted = !thorough && at.origin == ANNOUNCED && at.context;
        if (!trusted && at.origin != FREED_IN_STREAM && is_gone(&at) && drop_if_same(&at))
            events_send(CULVERT_MEM_RELEASING, at.span);
    }
}

// Puts back a record whose release was announced but did not happen.
static void restore(const struct record *old)
{
    if (old->origin == FREED_IN_STREAM || is_gone(old))
        return;
    write_begin(&lock);
    bool restored = add(old->span, old->origin, old->context);
    publish();
    if (restored)
        events_send(CULVERT_MEM_ALLOCATED, old->span);
}

// Leaves out any part that is allocated again already.
static void mark_freed_in_stream(struct span span, CUcontext context)
{
    for (uint64_t from = span.start, end = span_end(span); from < end;) {
        const struct record *next = first_in(from, end);
        uint64_t to = next ? next->span.start : end;
        if (from < to)
            add(span_between(from, to), FREED_IN_STREAM, context);
        from = next ? span_end(next->span) : end;
    }
}

void ledger_end_release(struct release *release, enum release_outcome outcome)
{
    CUcontext context = release->taken ? release->taken->context : NULL;
    for (struct record *at; (at = release->taken); free(at)) {
        release->taken = at->next;
        if (outcome == NOT_RELEASED)
            restore(at);
    }
    write_begin(&lock);
    if (outcome == RELEASED_IN_STREAM)
        mark_freed_in_stream(release->span, context);
    struct release **link = &releases;
    while (*link != release)
        link = &(*link)->next;
    *link = release->next;
    publish();
}
