#include "worker/backing/store.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "os/shared_file.h"
#include "os/thread.h"

#define GROWER_LIMIT 8 // one core clears pages at a tenth of the bus's speed

struct slab {
    struct slab *next;
    char *bytes;
    uint64_t size;
    uint64_t free; // a bit for each frame
    unsigned needed;
    CUcontext pinned_by;
    bool is_surplus;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t grown = PTHREAD_COND_INITIALIZER;
static struct slab *slabs;
static size_t free_frames;

static struct {
    size_t slabs_wanted;
    uint64_t slab_bytes;
    CUcontext context; // pins them, unless it is null
    bool takes_pages;
    unsigned threads;
} growth;

static uint64_t all_frames_of(const struct slab *slab)
{
    uint64_t count = slab->size / FRAME_BYTES;
    return count < PIECE_FRAME_LIMIT ? (1ULL << count) - 1 : UINT64_MAX;
}

// Unpinned memory still works, only more slowly.
static void pin(struct slab *slab, CUcontext context)
{
    if (!native_driver->cuMemHostRegister_v2(slab->bytes, slab->size, CU_MEMHOSTREGISTER_PORTABLE))
        slab->pinned_by = context;
}

static char *map_huge_pages(uint64_t size)
{
    char *wide = mmap(NULL, size + HUGE_PAGE_BYTES, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (wide == MAP_FAILED)
        return NULL;
    char *bytes = (char *)round_up((uintptr_t)wide, HUGE_PAGE_BYTES);
    munmap(wide, (size_t)(bytes - wide));
    munmap(bytes + size, (size_t)(wide + HUGE_PAGE_BYTES - bytes));
    madvise(bytes, size, MADV_HUGEPAGE);
    return bytes;
}

static struct slab *slab_new(uint64_t size, bool takes_pages, CUcontext context)
{
    struct slab *slab = calloc(1, sizeof *slab);
    if (!slab || !(slab->bytes = map_huge_pages(size))) {
        free(slab);
        return NULL;
    }
    slab->size = size;
    slab->free = all_frames_of(slab);
    // Pinning would fault the pages in under the driver's lock.
    for (uint64_t at = 0; takes_pages && at < size; at += PAGE_BYTES)
        ((volatile char *)slab->bytes)[at] = 0;
    if (context)
        pin(slab, context);
    return slab;
}

// A slab is counted before it is made, so that it never passes for the tenant's own memory.
static void grow(void)
{
    while (growth.slabs_wanted) {
        uint64_t size = growth.slab_bytes;
        CUcontext context = growth.context;
        bool takes_pages = growth.takes_pages;
        growth.slabs_wanted--;
        own_account->swap.host_used += size;
        pthread_mutex_unlock(&lock);
        struct slab *slab = slab_new(size, takes_pages, context);
        pthread_mutex_lock(&lock);
        if (slab) {
            slab->next = slabs;
            slabs = slab;
            free_frames += size / FRAME_BYTES;
        } else {
            own_account->swap.host_used -= size;
        }
        pthread_cond_broadcast(&grown);
    }
}

static void *run_grower(void *context)
{
    struct quiet quiet = quiet_begin();
    native_driver->cuCtxSetCurrent(context);
    pthread_mutex_lock(&lock);
    grow();
    native_driver->cuCtxSetCurrent(NULL);
    quiet_end(quiet);
    growth.threads--;
    pthread_cond_broadcast(&grown);
    pthread_mutex_unlock(&lock);
    return NULL;
}

// These two need the lock.
static void start_growth(size_t slab_count, uint64_t slab_bytes, bool takes_pages,
                         CUcontext context)
{
    growth.slabs_wanted = slab_count;
    growth.slab_bytes = slab_bytes;
    growth.takes_pages = takes_pages;
    growth.context = context;
    uint64_t threads = takes_pages ? min_u64(slab_count, min_u64(usable_cores(), GROWER_LIMIT)) : 0;
    while (growth.threads < threads && thread_start("culvert-store", run_grower, context))
        growth.threads++;
    if (!growth.threads)
        grow();
}

static void await_growers(void)
{
    while (growth.threads)
        pthread_cond_wait(&grown, &lock);
}

void store_begin_growth(size_t frames, uint64_t slab_bytes, CUcontext context)
{
    pthread_mutex_lock(&lock);
    uint64_t lacking = sub_sat(frames, free_frames) * FRAME_BYTES;
    start_growth((lacking + slab_bytes - 1) / slab_bytes, slab_bytes, context != NULL, context);
    pthread_mutex_unlock(&lock);
}

void store_end_growth(void)
{
    pthread_mutex_lock(&lock);
    growth.slabs_wanted = 0;
    await_growers();
    pthread_mutex_unlock(&lock);
}

bool store_grow_ahead(uint64_t bytes, uint64_t slab_bytes)
{
    pthread_mutex_lock(&lock);
    const struct slab *newest = slabs;
    start_growth(bytes / slab_bytes, slab_bytes, true, NULL);
    await_growers();
    bool has_grown = slabs != newest;
    pthread_mutex_unlock(&lock);
    return has_grown;
}

struct frame *store_take(size_t count)
{
    pthread_mutex_lock(&lock);
    while (free_frames < count && growth.threads)
        pthread_cond_wait(&grown, &lock);
    struct frame *frames = free_frames < count ? NULL : calloc(count, sizeof *frames);
    // Slabs that are in use fill up first, so that few are held by a few frames.
    size_t taken = 0;
    for (int takes_empty = 0; frames && takes_empty < 2; takes_empty++) {
        for (struct slab *slab = slabs; slab && taken < count; slab = slab->next) {
            bool is_fit = takes_empty || slab->free != all_frames_of(slab);
            for (; is_fit && slab->free && taken < count; slab->free &= slab->free - 1)
                frames[taken++] = (struct frame){
                    .slab = slab, .bytes = slab->bytes + __builtin_ctzll(slab->free) * FRAME_BYTES};
        }
    }
    free_frames -= taken;
    pthread_mutex_unlock(&lock);
    return frames;
}

void store_give(struct frame *frames, size_t count)
{
    pthread_mutex_lock(&lock);
    for (const struct frame *frame = frames; frame < frames + count; frame++)
        frame->slab->free |= 1ULL << (frame->bytes - frame->slab->bytes) / FRAME_BYTES;
    free_frames += count;
    pthread_mutex_unlock(&lock);
    free(frames);
}

void store_need(const struct frame *frames, size_t count, int step)
{
    pthread_mutex_lock(&lock);
    for (const struct frame *frame = frames; frame < frames + count; frame++) {
        frame->slab->needed += (unsigned)step;
        if (frame->slab->needed == (step > 0))
            own_account->swap.host_needed += (uint64_t)step * frame->slab->size;
    }
    pthread_mutex_unlock(&lock);
}

bool store_is_pinned(const struct frame *frame)
{
    return frame->slab->pinned_by;
}

size_t store_run(const struct frame *frames, size_t count, CUcontext context)
{
    if (!frames->slab->pinned_by)
        pin(frames->slab, context);
    size_t run = 1;
    while (run < count && frames[run].slab == frames->slab &&
           frames[run].bytes == frames->bytes + run * FRAME_BYTES)
        run++;
    return run;
}

void store_choose_surplus(uint64_t allowed)
{
    pthread_mutex_lock(&lock);
    uint64_t kept = own_account->swap.host_used;
    for (struct slab *slab = slabs; slab; slab = slab->next)
        slab->is_surplus = false;
    for (int loses_copies = 0; loses_copies < 2; loses_copies++) {
        for (struct slab *slab = slabs; slab && kept > allowed; slab = slab->next) {
            if (!slab->needed && loses_copies == (slab->free != all_frames_of(slab))) {
                slab->is_surplus = true;
                kept -= slab->size;
            }
        }
    }
    pthread_mutex_unlock(&lock);
}

bool store_is_surplus(const struct frame *frames, size_t count)
{
    while (count && !frames[count - 1].slab->is_surplus)
        count--;
    return count;
}

bool store_free_one_surplus(bool may_unpin)
{
    pthread_mutex_lock(&lock);
    struct slab **link = &slabs;
    while (*link && (!(*link)->is_surplus || ((*link)->pinned_by && !may_unpin)))
        link = &(*link)->next;
    struct slab *slab = *link;
    if (slab) {
        *link = slab->next;
        free_frames -= slab->size / FRAME_BYTES;
    }
    pthread_mutex_unlock(&lock);
    if (!slab)
        return false;
    if (slab->pinned_by && !native_driver->cuCtxPushCurrent_v2(slab->pinned_by)) {
        native_driver->cuMemHostUnregister(slab->bytes);
        native_driver->cuCtxPopCurrent_v2(&slab->pinned_by);
    }
    munmap(slab->bytes, slab->size);
    own_account->swap.host_used -= slab->size;
    free(slab);
    return true;
}

void store_forget_context(CUcontext context)
{
    pthread_mutex_lock(&lock);
    for (struct slab *slab = slabs; slab; slab = slab->next)
        if (slab->pinned_by == context)
            slab->pinned_by = NULL;
    pthread_mutex_unlock(&lock);
}
