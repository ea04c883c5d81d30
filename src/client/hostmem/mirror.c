#include "client/hostmem/mirror.h"

#include <sys/mman.h>

#include "client/hostmem/ranges.h"
#include "coherence/publisher.h"
#include "os/thread.h"

#define SHORTEST_POLL_NS (20 * NS_PER_US)
#define LONGEST_POLL_NS (20 * NS_PER_MS)

// The content lock guards these.
static bool is_pulling;
static struct publisher publisher;

static struct replica side_of(const struct host_range *range, bool is_file)
{
    return (struct replica){range->pages.start,
                            is_file ? range->backing.view : (uint8_t *)range->pages.start, NULL};
}

static void store_changes(const struct change *changes, size_t count)
{
    for (size_t i = 0; i < count; i++)
        change_apply(side_of(range_first(&mirrored_ranges, (struct span){changes[i].address, 1}),
                             !is_pulling),
                     &changes[i]);
}

// Nothing tells us when the program unmaps memory.
static bool search(struct span rest, bool with_loans, bool in_small_ranges)
{
    bool any = false;
    for (const struct host_range *at; (at = range_first(&mirrored_ranges, rest));) {
        struct span part = span_intersection(rest, at->pages);
        struct replica from = side_of(at, is_pulling);
        from.baseline = at->baseline;
        rest = span_after(rest, part);
        if (!(at->users[USE_OWNER] || (with_loans && at->users[USE_LAUNCH])) || at->is_new ||
            (at->pages.size <= SMALL_RANGE_BYTES) != in_small_ranges ||
            msync((void *)at->pages.start, at->pages.size, MS_ASYNC) != 0)
            continue;
        for (struct span piece; part.size; part = span_after(part, piece)) {
            piece = (struct span){part.start, min_u64(part.size, PUBLISHED_PIECE_BYTES)};
            any |= publisher_search(&publisher, from, piece, in_small_ranges, false) != 0;
        }
    }
    return any;
}

// Large ranges are skipped if `small_first` and no small one has changed.
static bool exchange(bool pulls, struct span bytes, bool with_loans, bool small_first)
{
    if (!mirrored_count)
        return false;
    bool any = false;
    pthread_mutex_lock(&content_lock);
    publisher.send = store_changes;
    is_pulling = pulls;
    do {
        any |= search(bytes, with_loans, true);
        any |= (any || !small_first) && search(bytes, with_loans, false);
    } while (publisher_wants_pass(&publisher));
    publisher_flush(&publisher);
    pthread_mutex_unlock(&content_lock);
    return any;
}

void mirrors_push(void)
{
    exchange(false, ALL_ADDRESSES, false, false);
}

void mirrors_pull(void)
{
    exchange(true, ALL_ADDRESSES, true, false);
}

void mirrors_push_loans(struct span bytes)
{
    exchange(false, bytes, true, false);
}

// It slows down while nothing changes, and sleeps while no work is outstanding.
static void *poll_for_changes(void *unused)
{
    (void)unused;
    for (int64_t pause = SHORTEST_POLL_NS;;) {
        nanosleep(&(struct timespec){.tv_nsec = pause}, NULL);
        bool slept = progress_await_work();
        bool is_small = !publisher_poll_is_due(&publisher, false);
        bool any = exchange(true, ALL_ADDRESSES, false, is_small);
        any |= exchange(false, ALL_ADDRESSES, false, is_small);
        if (!is_small)
            publisher_end_poll(&publisher, false);
        pause =
            any || slept ? SHORTEST_POLL_NS : (int64_t)min_u64(pause + pause / 8, LONGEST_POLL_NS);
    }
    return NULL;
}

void mirrors_start_polling(void)
{
    static atomic_flag started = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&started))
        thread_start("culvert-mirror", poll_for_changes, NULL);
}
