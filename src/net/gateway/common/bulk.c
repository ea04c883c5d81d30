#include "net/gateway/common/bulk.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "base/spans.h"
#include "net/gateway/common/session.h"
#include "protocol/memory_commands.h"

#define LANDING_LIMIT 64

// Pages that wait to be unmapped.
struct leftover {
    struct leftover *next;
    void *pages;
    size_t size;
    uint64_t sent;
    uint64_t expected;
};

static uint64_t last_sent;
static uint64_t last_expected;
static struct span landings[LANDING_LIMIT]; // of the latest expected transfers, by their number
static struct leftover *leftovers;

static struct {
    int64_t busy_since; // zero while nothing is unacknowledged
    int64_t busy_ns;
    uint64_t bytes;
    double best;
} sample;

double bulk_best_ns_per_byte(void)
{
    if (!sample.busy_since || link_bulk_sent(session_link) < last_sent)
        return sample.best;
    sample.busy_ns += clock_ns() - sample.busy_since;
    sample.busy_since = 0;
    if (sample.bytes >= LINK_SAMPLE_BYTES) {
        double cost = (double)sample.busy_ns / (double)sample.bytes;
        sample = (__typeof__(sample)){.best = sample.best > 0 && sample.best < cost ? sample.best
                                                                                    : cost};
    }
    return sample.best;
}

void bulk_send(const void *bytes, size_t size)
{
    bulk_best_ns_per_byte();
    if (!sample.busy_since)
        sample.busy_since = clock_ns();
    sample.bytes += size;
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

void bulk_discard(size_t size)
{
    void *sink = mmap(NULL, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (session_expect(sink != MAP_FAILED, "a transfer's size")) {
        bulk_expect(sink, size);
        unmap_after_bulk(sink, size);
    }
}
