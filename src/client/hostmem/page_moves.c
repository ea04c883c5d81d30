#include "client/hostmem/page_moves.h"

#include <alloca.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/log.h"
#include "client/hostmem/write_barrier.h"
#include "os/copy_pool.h"
#include "os/maps.h"
#include "os/shared_file.h"

#define PIECE_BYTES (64 * MIB) // which is all that exists twice
#define FRAMES_BYTES (32 * KIB)
#define POPULATE_WRITE 23 // since Linux 5.14

struct move {
    struct span pages;
    const struct backing *backing;
    uint8_t *baseline;
    bool is_inward;
    bool in_child;
    bool visits_all;
    uint64_t done; // bytes
};

struct piece {
    struct span pages;
    int protection;
    uint8_t *replacement;
    uint8_t *baseline;
};

// The kernel writes to a thread's control block by itself, and a failed call to errno.
bool pages_may_move(struct span pages)
{
    char status[2 * KIB] = "";
    int file = open("/proc/self/status", O_RDONLY | O_CLOEXEC);
    const char *pinned =
        read(file, status, sizeof status - 1) > 0 ? strstr(status, "VmPin:") : NULL;
    close(file);
    return !(pinned && strtoul(pinned + strlen("VmPin:"), NULL, 10)) &&
           !span_holds(pages, (uintptr_t)&errno) &&
           !spans_overlap(pages, (struct span){pthread_self(), PAGE_BYTES});
}

__attribute__((no_sanitize("address", "thread"))) static void touch(char *unused, const char *pages,
                                                                    size_t size)
{
    (void)unused;
    for (size_t at = 0; at < size; at += PAGE_BYTES)
        (void)((const volatile char *)pages)[at];
}

__attribute__((noinline)) static bool replace(struct move move, struct piece piece)
{
    void *home = (void *)piece.pages.start;
    size_t size = piece.pages.size;
    bool has_writers = piece.protection & PROT_WRITE && !move.in_child;
    bool done = !has_writers || write_barrier_raise(piece.pages);
    if (done && move.is_inward && piece.baseline) {
        changes_copy((struct replica){piece.pages.start, home, piece.baseline}, piece.replacement,
                     piece.pages);
    } else if (done) {
        pool_copy_pages(piece.replacement, home, size);
        if (piece.baseline)
            pool_copy_pages(piece.baseline, piece.replacement, size);
    }
    // With an old size of zero, mremap makes a second mapping of shared pages.
    done = done && mremap(piece.replacement, move.is_inward ? 0 : size, size,
                          MREMAP_MAYMOVE | MREMAP_FIXED, home) == home;
    mprotect(home, size, piece.protection);
    if (has_writers)
        write_barrier_lower(piece.pages);
    return done;
}

// This thread must not write to the pages, so if they are of its stack it works below them. Nor
// may it start the pool's threads then, which allocates.
__attribute__((no_sanitize("address"))) static bool move_piece(const struct move *move,
                                                               struct piece piece)
{
    uintptr_t frame = (uintptr_t)__builtin_frame_address(0);
    bool is_own_stack = spans_overlap(piece.pages, span_between(frame - FRAMES_BYTES, frame));
    volatile char *room = alloca(1 + (is_own_stack ? sub_sat(frame, piece.pages.start) : 0));
    *room = 0;
    if (!(piece.protection & PROT_READ))
        mprotect((void *)piece.pages.start, piece.pages.size, piece.protection | PROT_READ);
    pool_read(touch, (void *)piece.pages.start, piece.pages.size);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool done = replace(*move, piece);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    (void)*room;
    return done;
}

// The first and last page go alone, since their other users should hardly have to wait.
static size_t next_piece_size(struct span part, uint64_t at)
{
    uint64_t last = span_end(part) - PAGE_BYTES;
    return at == part.start || at == last ? PAGE_BYTES
                                          : min_u64(round_up(at + 1, PIECE_BYTES), last) - at;
}

static void populate_huge_pages(const uint8_t *view, size_t size)
{
    uint64_t start = round_up((uintptr_t)view, HUGE_PAGE_BYTES);
    pool_populate((void *)start,
                  sub_sat(round_down((uintptr_t)view + size, HUGE_PAGE_BYTES), start));
}

// `at` is the part's place among the move's pages, which it may lie beyond.
static bool move_part(struct move *move, const struct mapping *mapping, struct span part, size_t at,
                      uint8_t *replacement)
{
    struct piece piece = {.protection = (mapping->readable ? PROT_READ : 0) |
                                        (mapping->writable ? PROT_WRITE : 0) |
                                        (mapping->executable ? PROT_EXEC : 0)};
    for (size_t done = 0; done < part.size; done += piece.pages.size, at += piece.pages.size) {
        piece.pages = (struct span){part.start + done, next_piece_size(part, part.start + done)};
        piece.replacement = replacement + done;
        bool is_inside = at + piece.pages.size <= move->pages.size;
        piece.baseline = move->baseline && is_inside ? move->baseline + at : NULL;
        if (move->is_inward && !move->baseline)
            populate_huge_pages(piece.replacement, piece.pages.size);
        if (!move_piece(move, piece))
            return false;
        move->done += piece.pages.size;
        if (move->is_inward && piece.pages.size > PAGE_BYTES) { // or they would count twice
            madvise(piece.replacement, piece.pages.size, MADV_DONTNEED);
            madvise((void *)piece.pages.start, piece.pages.size, POPULATE_WRITE);
        } else if (!move->is_inward && !move->in_child && !move->baseline && is_inside) {
            madvise(move->backing->view + at, piece.pages.size, MADV_REMOVE);
        }
    }
    return true;
}

static bool move_mapping_in(const struct mapping *mapping, void *argument)
{
    struct move *move = argument;
    size_t at = move->done;
    struct span part =
        span_intersection(span_between(mapping->start, mapping->end),
                          (struct span){move->pages.start + at, move->pages.size - at});
    if (mapping->end <= move->pages.start + at)
        return true;
    return part.size && part.start == move->pages.start + at && !mapping->shared &&
           move_part(move, mapping, part, at, move->backing->view + at) &&
           move->done < move->pages.size;
}

bool pages_move_in(struct span pages, const struct backing *backing, uint8_t *baseline,
                   bool is_blank)
{
    struct move move = {pages, backing, is_blank ? NULL : baseline, .is_inward = true};
    maps_walk_from(pages.start, move_mapping_in, &move);
    pool_rest();
    if (move.done && move.done < pages.size)
        pages_move_out((struct span){pages.start, move.done}, backing, baseline, false);
    return move.done == pages.size;
}

static bool move_mapping_out(const struct mapping *mapping, void *argument)
{
    struct move *move = argument;
    const struct backing *backing = move->backing;
    uint64_t base = mapping->start - mapping->offset;
    struct span in_file = span_intersection(
        (struct span){mapping->offset, mapping->end - mapping->start},
        (struct span){backing->offset, backing->ends_file ? INT64_MAX : move->pages.size});
    if (mapping->shared && mapping->inode == backing->inode && in_file.size &&
        strstr(mapping->path, "memfd:culvert") &&
        base != (uintptr_t)backing->view - backing->offset) {
        uint8_t *fresh = mmap(NULL, in_file.size, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (fresh == MAP_FAILED ||
            !move_part(move, mapping, (struct span){base + in_file.start, in_file.size},
                       in_file.start - backing->offset, fresh))
            log_once(LOG_ERROR, "registered memory cannot be made private again, so a child of "
                                "fork() would share it: %m; check the sysctl vm.max_map_count");
    }
    return move->visits_all || mapping->end < span_end(move->pages);
}

// What is missing at its address, the program has unmapped or moved.
void pages_move_out(struct span pages, const struct backing *backing, uint8_t *baseline,
                    bool in_child)
{
    struct move move = {pages, backing, baseline, .in_child = in_child};
    if (baseline)
        pool_copy_pages(baseline, backing->view, pages.size);
    maps_walk_from(pages.start, move_mapping_out, &move);
    move.visits_all = true;
    if (move.done < pages.size)
        maps_walk(move_mapping_out, &move);
    pool_rest();
}
