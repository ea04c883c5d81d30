#include "bridge/far_memory.h"

#include <stdlib.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "base/log.h"
#include "bridge/session.h"
#include "bridge/transfers.h"
#include "wire/copy_pool.h"
#include "wire/layout.h"
#include "wire/shared_file.h"

#define POPULATED_AT_ONCE (64 * MIB)
#define DUTY_LIMIT (1 << 20) // sixteen contexts with every fence in use

// What is to be done about a fence.
struct duty {
    struct duty *next;
    uint64_t fence;
    _Atomic uint32_t *word;
    uint32_t value;
    bool was_hidden;
    struct span download;
    uint64_t last_bulk; // that must land before a release
};

// The newest first.
static struct duty *watches;
static struct duty *releases;
static size_t duty_count;

static bool has_room_for(uint64_t size)
{
    struct sysinfo machine;
    return sysinfo(&machine) == 0 && size <= USER_ADDRESS_LIMIT &&
           region_bytes + size <= (uint64_t)machine.totalram * machine.mem_unit / 4 * 3;
}

int far_memory_map(const struct parcel *parcel)
{
    struct span pages = parcel->span;
    if (!has_room_for(pages.size)) {
        log_once(LOG_WARN, "a client's host memory would fill over 3/4 of this machine's; refused");
        return -1;
    }
    int file = shared_file_create("culvert-host", span_end(pages));
    uint8_t *bytes = file < 0 ? NULL : region_map(parcel->token, file, pages);
    if (!bytes && file >= 0)
        close(file);
    // Huge pages are several times quicker to pin and to fill.
    for (size_t at = 0; bytes && !pages.start && at < pages.size; at += POPULATED_AT_ONCE) {
        pool_populate(bytes + at, smaller(POPULATED_AT_ONCE, pages.size - at));
        session_breathe();
    }
    return bytes ? file : -1;
}

static void drop(struct duty **link)
{
    struct duty *duty = *link;
    *link = duty->next;
    duty_count--;
    free(duty);
}

static void drop_those_in(struct duty **link, struct span pages)
{
    while (*link) {
        if ((*link)->fence - pages.start < pages.size)
            drop(link);
        else
            link = &(*link)->next;
    }
}

static bool has_hidden_part(struct span span)
{
    struct span part;
    for (const struct region *at; (at = region_first(&regions, span, &part));
         span = span_after(span, part))
        if (!at->twin)
            return true;
    return false;
}

static void add_duty(struct duty **list, const struct parcel *parcel)
{
    _Atomic uint32_t *word = region_fence(parcel->token);
    struct duty *duty = word && session_expect(duty_count < DUTY_LIMIT, "too many fences")
                            ? malloc(sizeof *duty)
                            : NULL;
    if (word && !duty)
        session_fail("the server's gateway ran out of memory");
    if (!duty)
        return;
    *duty = (struct duty){
        *list,        parcel->token,       word, parcel->number, has_hidden_part(parcel->span),
        parcel->span, bulk_last_expected()};
    *list = duty;
    duty_count++;
}

static bool expose(const struct parcel *parcel)
{
    struct region *region = (struct region *)range_index_find(&regions, parcel->token);
    if (!session_expect(region && !region->twin, "an exposure"))
        return true;
    if (bulk_must_wait(region->bytes, region->span.size))
        return false;
    region->copied = parcel->span;
    region_expose(region);
    return true;
}

bool far_memory_receive(const struct parcel *parcel, size_t payload_size)
{
    switch (parcel->kind) {
    case PARCEL_PLACE:
        region_place(parcel->token, parcel->span.start);
        return true;
    case PARCEL_UNMAP:
        drop_those_in(&watches, parcel->span);
        drop_those_in(&releases, parcel->span);
        regions_remove(parcel->span);
        return true;
    case PARCEL_EXPOSE:
        return expose(parcel);
    case PARCEL_WATCH:
        add_duty(&watches, parcel);
        return true;
    case PARCEL_RELEASE:
        add_duty(&releases, parcel);
        return true;
    default:
        return transfers_receive(parcel, payload_size, false);
    }
}

static bool has_fired(const struct duty *watch)
{
    return (int32_t)(*watch->word - watch->value) >= 0;
}

static bool try_release(const struct duty *release)
{
    bool landed = bulk_has_landed(release->last_bulk);
    if (landed)
        *release->word = release->value;
    return landed;
}

// Returns them oldest first. They are tested newest first, so whatever came before one that is due
// in its stream is found due too.
static struct duty *take_due(struct duty **link, bool (*is_due)(const struct duty *))
{
    struct duty *due = NULL;
    for (struct duty *at; (at = *link);) {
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

static void announce(struct duty *done)
{
    for (; done; drop(&done))
        session_send((struct parcel){PARCEL_FENCE, done->value, done->fence}, NULL, 0);
}

bool far_memory_send(bool reports_work)
{
    struct duty *released = take_due(&releases, try_release);
    announce(released);
    bool changed = !reports_work && transfers_poll();
    struct duty *fired = take_due(&watches, has_fired);
    for (const struct duty *at = fired; at; at = at->next) {
        // If it has been exposed since, the near side has left these bytes out of its twin.
        if (at->was_hidden) {
            transfers_send_hidden(at->download, true);
            transfers_send_exposed(at->download);
        }
    }
    if (reports_work || changed || fired)
        transfers_send_changes();
    bool any = released || changed || fired;
    announce(fired);
    if (watches)
        session_look_again_soon();
    unmap_what_is_due();
    return any;
}
