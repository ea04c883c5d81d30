// The child copies the moved pages while its parent waits. But it writes to its stack and heap
// before any handler runs, so pages that hold other data too are mirrored for the time of the fork.
#include "client/hostmem/forks.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/hostmem/ranges.h"
#include "client/state/allocations.h"

struct mixed_page {
    struct mixed_page *next;
    struct span page;
};

// The layout lock is held from the first handler to the second.
static struct mixed_page *mixed_pages;
static int child_is_copying[2];
static bool in_child; // which has its copy, and cannot register more

static bool is_moved(const struct host_range *range)
{
    return !in_child && range && range->backing.view && !range->baseline;
}

static void move_out_if_mixed(uint64_t start)
{
    struct span page = {start, PAGE_BYTES};
    struct allocation found;
    allocation_describe(start, &found);
    bool is_mixed =
        span_end(found.span) < span_end(page) && is_moved(range_first(&host_ranges, page));
    struct mixed_page *mixed = is_mixed ? malloc(sizeof *mixed) : NULL;
    if (mixed) {
        *mixed = (struct mixed_page){mixed_pages, page};
        mixed_pages = mixed;
        ranges_move_out(page);
    }
}

static void prepare(void)
{
    pthread_mutex_lock(&layout_lock);
    bool any = false;
    struct span rest = ALL_ADDRESSES;
    for (const struct host_range *at; (at = range_first(&host_ranges, rest));) {
        struct span pages = at->pages;
        rest = span_after(rest, pages);
        if (is_moved(at)) {
            any = true;
            move_out_if_mixed(pages.start);
            move_out_if_mixed(span_end(pages) - PAGE_BYTES);
        }
    }
    if (!any || pipe2(child_is_copying, O_CLOEXEC) != 0)
        child_is_copying[0] = child_is_copying[1] = -1;
}

static void resume_parent(void)
{
    int forks_errno = errno;
    close(child_is_copying[1]);
    while (read(child_is_copying[0], &(char){0}, 1) < 0 && errno == EINTR)
        ;
    close(child_is_copying[0]);
    for (struct mixed_page *mixed; (mixed = mixed_pages); free(mixed)) {
        mixed_pages = mixed->next;
        ranges_move_in(mixed->page, true);
    }
    pthread_mutex_unlock(&layout_lock);
    errno = forks_errno;
}

static void start_child(void)
{
    struct span rest = ALL_ADDRESSES;
    for (const struct host_range *at; (at = range_first(&host_ranges, rest));) {
        rest = span_after(rest, at->pages);
        if (is_moved(at))
            pages_move_out(at->pages, &at->backing, NULL, true);
    }
    close(child_is_copying[0]);
    close(child_is_copying[1]);
    for (struct mixed_page *mixed; (mixed = mixed_pages); free(mixed))
        mixed_pages = mixed->next;
    in_child = true;
    layout_lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
}

static void add_handlers(void)
{
    pthread_atfork(prepare, resume_parent, start_child);
}

void forks_watch(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, add_handlers);
}
