#include "client/hostmem/ranges.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/hostmem/pinned_limits.h"
#include "client/hostmem/remote.h"
#include "client/rpc/waits.h"
#include "os/shared_file.h"
#include "protocol/layout.h"

#define ROOM_TO_GROW TIB // for mremap; a file's holes cost nothing

pthread_mutex_t layout_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
pthread_mutex_t content_lock = PTHREAD_MUTEX_INITIALIZER;
struct range_index host_ranges;
struct range_index mirrored_ranges;
_Atomic unsigned mirrored_count;

// Needs both locks.
static void count_mirrored(struct host_range *range, int change)
{
    if (change > 0)
        range_index_add(&mirrored_ranges, &range->pages);
    else
        range_index_remove(&mirrored_ranges, &range->pages);
    mirrored_count += change;
    call_hook.users += change;
    memory_needs_replies += change;
}

static uint8_t *make_baseline(size_t size)
{
    void *zeros = mmap(NULL, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return zeros == MAP_FAILED ? NULL : zeros;
}

static void unmap_own(const struct host_range *range)
{
    if (range->backing.view)
        munmap(range->backing.view, range->pages.size);
    if (range->baseline)
        munmap(range->baseline, range->pages.size);
}

// Returns its file. The offset lets huge pages be mapped at the program's address.
static int make_backing(struct host_range *range)
{
    size_t size = range->pages.size;
    uint64_t offset = size < HUGE_PAGE_BYTES ? 0 : range->pages.start % HUGE_PAGE_BYTES;
    struct stat facts = {0};
    int file =
        shared_file_create("culvert-registered",
                           max_u64(offset + size, min_u64(ROOM_TO_GROW, shared_file_size_limit())));
    uint8_t *view = file < 0 ? NULL : shared_file_map_aligned(file, 0, offset + size);
    if (view && offset)
        munmap(view, offset);
    fstat(file, &facts);
    range->backing = (struct backing){view ? view + offset : NULL, facts.st_ino, offset, true};
    range->baseline = view ? make_baseline(size) : NULL;
    if (!range->baseline)
        explain_shared_memory_failure(size);
    return file;
}

static CUresult map_in_worker(struct host_range *range, int file, uint64_t offset,
                              enum placement placement)
{
    file_id id = connection_send_file(file);
    if (!id)
        return connection_lose();
    remote_tell((struct memory_command){COMMAND_MAP, offset / PAGE_BYTES, id, range->pages});
    // The server's gateway passes on a file of its own, or none when it has no memory for one.
    CUresult result =
        rpc_cvMapHost(id, connection.remote ? 0 : offset, range->pages, placement, &range->alias);
    range->is_at_home = placement != PLACE_AT_ALIAS;
    if (result)
        remote_tell((struct memory_command){COMMAND_UNMAP, .span = range->pages});
    return result == CUDA_ERROR_OPERATING_SYSTEM ? CUDA_ERROR_OUT_OF_MEMORY : result;
}

// This and the others that are static need the layout lock.
static void unmap_everywhere(struct host_range *range)
{
    remote_tell((struct memory_command){COMMAND_UNMAP, .span = range->pages});
    rpc_cvUnmapHost(range->is_at_home ? range->pages.start : 0, range->alias, range->pages.size);
    unmap_own(range);
    free(range);
}

static CUresult add(struct span pages, struct source source)
{
    struct host_range *range = calloc(1, sizeof *range);
    if (!range)
        return CUDA_ERROR_OUT_OF_MEMORY;
    range->pages = pages;
    range->is_new = true;
    bool mirrors = source.file < 0;
    if (mirrors) {
        source.file = make_backing(range);
        source.offset = range->backing.offset;
    }
    CUresult result = mirrors && !range->baseline
                          ? CUDA_ERROR_OUT_OF_MEMORY
                          : map_in_worker(range, source.file, source.offset, source.placement);
    if (result == CUDA_ERROR_ALREADY_MAPPED && source.may_be_at_alias)
        result = map_in_worker(range, source.file, source.offset, PLACE_AT_ALIAS);
    if (mirrors)
        close(source.file);
    if (result) {
        unmap_own(range);
        free(range);
        return result;
    }
    pthread_mutex_lock(&content_lock);
    bool added = range_index_add(&host_ranges, &range->pages);
    if (added && mirrors)
        count_mirrored(range, 1);
    pthread_mutex_unlock(&content_lock);
    if (!added)
        unmap_everywhere(range);
    return added ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

// Needs both locks.
static void list(struct host_range *range, int change)
{
    if (change > 0)
        range_index_add(&host_ranges, &range->pages);
    else
        range_index_remove(&host_ranges, &range->pages);
    if (range->baseline)
        count_mirrored(range, change);
}

// Afterwards no range reaches across the address.
static bool split_at(uint64_t address)
{
    struct host_range *lower = range_first(&host_ranges, (struct span){address, 1});
    if (!lower || lower->pages.start == address)
        return true;
    struct host_range *upper = malloc(sizeof *upper);
    if (!upper)
        return false;
    size_t size = address - lower->pages.start;
    pthread_mutex_lock(&content_lock);
    list(lower, -1);
    *upper = *lower;
    lower->pages.size = size;
    lower->backing.ends_file = false;
    upper->pages = span_after(upper->pages, lower->pages);
    upper->backing.offset += size;
    upper->backing.view = lower->backing.view ? lower->backing.view + size : NULL;
    upper->baseline = lower->baseline ? lower->baseline + size : NULL;
    upper->alias += upper->alias ? size : 0;
    list(lower, 1);
    list(upper, 1);
    pthread_mutex_unlock(&content_lock);
    return true;
}

static void count_user(struct host_range *range, enum use use, int change)
{
    pthread_mutex_lock(&content_lock);
    range->users[use] += change;
    range->is_new &= use != USE_LAUNCH;
    pthread_mutex_unlock(&content_lock);
}

CUresult ranges_hold(struct span pages, enum use use, struct source source)
{
    pthread_mutex_lock(&layout_lock);
    CUresult result = split_at(pages.start) && split_at(span_end(pages)) ? CUDA_SUCCESS
                                                                         : CUDA_ERROR_OUT_OF_MEMORY;
    struct span rest = pages;
    while (!result && rest.size) {
        struct host_range *next = range_first(&host_ranges, rest);
        if (next && next->pages.start == rest.start) {
            count_user(next, use, 1);
            rest = span_after(rest, next->pages);
        } else {
            struct source part = source;
            part.offset += rest.start - pages.start;
            result = add(next ? span_between(rest.start, next->pages.start) : rest, part);
        }
    }
    if (result)
        ranges_release(span_between(pages.start, rest.start), use);
    pthread_mutex_unlock(&layout_lock);
    return result;
}

static void move_out(struct host_range *range, bool mirrors)
{
    if (!range->backing.view || range->baseline)
        return;
    pthread_mutex_lock(&content_lock);
    range->baseline = mirrors ? make_baseline(range->pages.size) : NULL;
    if (range->baseline || !mirrors)
        pages_move_out(range->pages, &range->backing, range->baseline, false);
    if (range->baseline)
        count_mirrored(range, 1);
    pthread_mutex_unlock(&content_lock);
}

// Once its owner has gone, a shared range may no longer be what the program has at that address.
static void settle_without_owner(struct host_range *range)
{
    struct host_range old = *range;
    bool is_lent = old.users[USE_LOAN] || old.users[USE_LAUNCH];
    move_out(range, is_lent);
    if (is_lent && range->backing.view)
        return;
    pthread_mutex_lock(&content_lock);
    list(range, -1);
    pthread_mutex_unlock(&content_lock);
    unmap_everywhere(range);
    if (is_lent && !add(old.pages, (struct source){.file = -1})) {
        for (enum use use = USE_LOAN; use < USE_COUNT; use++)
            count_user(range_first(&host_ranges, old.pages), use, (int)old.users[use]);
        remote_expose(old.pages, false);
    }
}

void ranges_release(struct span pages, enum use use)
{
    pthread_mutex_lock(&layout_lock);
    for (struct host_range *at; (at = range_first(&host_ranges, pages));) {
        pages = span_after(pages, at->pages);
        count_user(at, use, -1);
        if (!at->users[USE_OWNER])
            settle_without_owner(at);
    }
    pthread_mutex_unlock(&layout_lock);
}

bool ranges_move_in(struct span pages, bool may_move)
{
    bool all = true;
    pthread_mutex_lock(&layout_lock);
    pthread_mutex_lock(&content_lock);
    for (struct host_range *at; (at = range_first(&mirrored_ranges, pages));) {
        pages = span_after(pages, at->pages);
        if (may_move && pages_move_in(at->pages, &at->backing, at->baseline, at->is_new)) {
            count_mirrored(at, -1);
            munmap(at->baseline, at->pages.size);
            at->baseline = NULL;
        } else {
            all = false;
        }
        at->is_new = false;
    }
    pthread_mutex_unlock(&content_lock);
    pthread_mutex_unlock(&layout_lock);
    return all;
}

void ranges_move_out(struct span pages)
{
    pthread_mutex_lock(&layout_lock);
    bool is_split = split_at(pages.start) && split_at(span_end(pages));
    for (struct host_range *at; is_split && (at = range_first(&host_ranges, pages));) {
        pages = span_after(pages, at->pages);
        move_out(at, true);
    }
    pthread_mutex_unlock(&layout_lock);
}

uint64_t ranges_worker_address(struct span bytes, bool at_alias)
{
    uint64_t address = 0;
    struct span rest = pages_of(bytes.start, bytes.size);
    pthread_mutex_lock(&layout_lock);
    for (const struct host_range *at; (at = range_first(&host_ranges, rest));) {
        uint64_t start = at_alias ? at->alias : at->is_at_home ? at->pages.start : 0;
        uint64_t here = start + (bytes.start - at->pages.start);
        bool fits = start && (!address || address == here);
        address = fits ? here : 0;
        rest = fits ? span_after(rest, span_intersection(rest, at->pages)) : (struct span){0};
    }
    pthread_mutex_unlock(&layout_lock);
    return address;
}

CUresult worker_unregister(struct context *context, uint64_t start)
{
    struct context *current = this_thread.context;
    uint8_t mode = capture_mode_relax();
    this_thread.context = context->usable ? context : current;
    CUresult result = rpc_cuMemHostUnregister((void *)start);
    this_thread.context = current;
    this_thread.capture_mode = mode;
    return result;
}
