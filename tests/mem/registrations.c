// The registration cache, and a seeded comparison of it and the type cache with a naive model.
#include <pthread.h>
#include <stdlib.h>

#include "support.h"

#define LIVE_LIMIT 1024
#define BLOCK_COUNT 12
#define HOLD_COUNT 6

// Stands for a network card.
static struct {
    pthread_mutex_t lock;
    struct span live[LIVE_LIMIT]; // a registration is one of these; unused ones are empty
    unsigned registrations;
    int refusal;
} card = {.lock = PTHREAD_MUTEX_INITIALIZER};

static struct culvert_mem_rcache *cache;

static int register_region(void *user, struct culvert_mem_region *region)
{
    EXPECT(user == &card);
    if (card.refusal)
        return card.refusal;
    pthread_mutex_lock(&card.lock);
    struct span *entry = card.live;
    while (entry->size)
        EXPECT(++entry < card.live + LIVE_LIMIT);
    *entry = (struct span){(uintptr_t)region->start, region->size};
    region->registration = entry;
    card.registrations++;
    pthread_mutex_unlock(&card.lock);
    return 0;
}

static void deregister_region(void *user, const struct culvert_mem_region *region)
{
    pthread_mutex_lock(&card.lock);
    struct span *entry = region->registration;
    EXPECT(entry->start == (uintptr_t)region->start && entry->size == region->size);
    entry->size = 0;
    pthread_mutex_unlock(&card.lock);
}

static size_t registered_bytes(void)
{
    size_t bytes = 0;
    for (size_t i = 0; i < LIVE_LIMIT; i++)
        bytes += card.live[i].size;
    return bytes;
}

static void create_cache(size_t alignment, size_t max_bytes, size_t max_regions)
{
    struct culvert_mem_rcache_config config = {register_region, deregister_region, &card,
                                               alignment,       max_bytes,         max_regions};
    OK(culvert_mem_rcache_create(&config, &cache));
    use_primary_context();
}

static void destroy_cache(void)
{
    OK(culvert_mem_rcache_destroy(cache));
    EXPECT(registered_bytes() == 0);
}

static const struct culvert_mem_region *hold(uint64_t start, size_t size)
{
    const struct culvert_mem_region *region;
    OK(culvert_mem_rcache_get(cache, (void *)start, size, &region));
    const struct span *entry = region->registration;
    EXPECT(entry->start <= start && start + size <= entry->start + entry->size);
    return region;
}

// Returns whether that took a registration.
static bool use(uint64_t start, size_t size)
{
    unsigned before = card.registrations;
    culvert_mem_rcache_put(hold(start, size));
    return card.registrations > before;
}

TEST(regions_merge_and_outlive_their_replacement)
{
    create_cache(0, 0, 0);
    CUdeviceptr start = allocate(MIB);
    const struct culvert_mem_region *held = hold(start, 100);
    EXPECT(use(start + 200, 100) && !use(start + 10, 90));
    EXPECT(use(start + 50, 200) && !use(start, 300));
    EXPECT(registered_bytes() == 300 + 100);
    EXPECT(culvert_mem_rcache_destroy(cache) == CULVERT_MEM_BUSY);
    culvert_mem_rcache_put(held);
    EXPECT(registered_bytes() == 300);
    destroy_cache();
}

TEST(alignment_stops_at_the_allocation)
{
    create_cache(PAGE_BYTES, 0, 0);
    CUdeviceptr large = allocate(4 * MIB), small = allocate(512), mapped = reserve(4 * MIB);
    EXPECT(use(large + PAGE_BYTES - 1, 2) && registered_bytes() == 2 * PAGE_BYTES);
    EXPECT(use(small + 1, 1) && registered_bytes() == 2 * PAGE_BYTES + 512);
    map_new_memory(mapped, 2 * MIB);
    map_new_memory(mapped + 2 * MIB, 2 * MIB);
    EXPECT(use(mapped + MIB, 2 * MIB) && !use(mapped + MIB, 2 * MIB));
    OK(cuMemUnmap(mapped + 2 * MIB, 2 * MIB));
    EXPECT(registered_bytes() == 2 * PAGE_BYTES + 512);
    destroy_cache();
}

TEST(release_invalidates_regions)
{
    create_cache(0, 0, 0);
    CUdeviceptr start = allocate(MIB);
    const struct culvert_mem_region *held = hold(start, 100);
    EXPECT(use(start + 100, 200));
    OK(cuMemFree(start));
    EXPECT(registered_bytes() == 100);
    start = allocate(MIB);
    EXPECT(use(start, 100));
    culvert_mem_rcache_put(held);
    EXPECT(!use(start, 100) && registered_bytes() == 100);
    OK(cuDevicePrimaryCtxReset(0));
    struct culvert_mem_stats stats;
    OK(culvert_mem_rcache_stats(cache, &stats));
    EXPECT(stats.hits == 1 && stats.misses == 3 && stats.invalidations == 3 && !stats.entries);
    EXPECT(registered_bytes() == 0);
    destroy_cache();
}

TEST(eviction_takes_the_oldest_unused_region)
{
    create_cache(0, 300, 0);
    CUdeviceptr start = allocate(MIB);
    const struct culvert_mem_region *held = hold(start, 100);
    EXPECT(use(start + 100, 100) && use(start + 200, 100) && !use(start + 100, 100));
    EXPECT(use(start + 300, 100) && registered_bytes() == 300);
    EXPECT(!use(start, 100) && !use(start + 100, 100) && use(start + 200, 100));
    EXPECT(use(start + 1000, 301) && registered_bytes() == 300); // too large ever to stay
    culvert_mem_rcache_put(held);
    destroy_cache();
}

TEST(unwatched_memory_is_not_cached)
{
    static char ordinary[100];
    create_cache(0, 0, 0);
    EXPECT(use((uintptr_t)ordinary, 100) && use((uintptr_t)ordinary, 100) && !registered_bytes());
    destroy_cache();
}

TEST(nothing_is_cached_without_events)
{
    OK(setenv("CULVERT_MEM_HOOKS", "none", true) || setenv("CULVERT_MEM_CACHE", "try", true));
    create_cache(0, 0, 0);
    CUdeviceptr start = allocate(MIB);
    EXPECT(use(start, 100) && use(start, 100) && !registered_bytes());
    destroy_cache();
}

TEST(failed_registration_and_bad_arguments)
{
    struct culvert_mem_rcache_config config = {register_region, deregister_region, .alignment = 3};
    EXPECT(culvert_mem_rcache_create(&config, &cache) == CULVERT_MEM_INVALID);
    EXPECT(strstr(culvert_mem_error(), "power of two"));
    EXPECT(culvert_mem_rcache_create(NULL, &cache) == CULVERT_MEM_INVALID);
    EXPECT(culvert_mem_query(&config, NULL) == CULVERT_MEM_INVALID);
    create_cache(0, 0, 0);
    void *start = (void *)(uintptr_t)allocate(MIB);
    const struct culvert_mem_region *region;
    EXPECT(culvert_mem_rcache_get(cache, start, 0, &region) == CULVERT_MEM_INVALID);
    EXPECT(culvert_mem_rcache_get(cache, start, SIZE_MAX, &region) == CULVERT_MEM_INVALID);
    card.refusal = -12;
    EXPECT(culvert_mem_rcache_get(cache, start, 100, &region) == CULVERT_MEM_REGISTER_FAILED);
    EXPECT(strstr(culvert_mem_error(), "returned -12 for 100 bytes"));
    card.refusal = 0;
    EXPECT(use((uintptr_t)start, 100));
    destroy_cache();
}

static CUdeviceptr common;

static void share_and_churn(unsigned number)
{
    struct random own_dice = {number};
    use_primary_context();
    for (int round = 0; round < 30; round++) {
        CUdeviceptr own = allocate(64 * KIB);
        const struct culvert_mem_region *held = hold(own, 64 * KIB);
        for (int i = 0; i < 20; i++)
            culvert_mem_rcache_put(
                hold(common + random_below(&own_dice, MIB / 2), 1 + random_size(&own_dice, 16)));
        culvert_mem_rcache_put(held);
        OK(cuMemFree(own));
    }
}

TEST(threads_share_a_registration_cache)
{
    create_cache(256, 256 * KIB, 16);
    common = allocate(MIB);
    run_on_threads(8, share_and_churn);
    OK(cuMemFree(common));
    EXPECT(registered_bytes() == 0);
    destroy_cache();
}

enum allocator {
    PLAIN,
    MANAGED,
    PINNED,
    POOLED,
    MAPPED,
    ALLOCATOR_COUNT
};

// The model: the live memory, and the cached regions as an unsorted list.
static struct block {
    struct span span;
    enum allocator allocator;
    bool is_live;
} blocks[BLOCK_COUNT];

static struct modelled {
    struct span span; // empty if it is not cached
    unsigned holders;
    unsigned last_put;
} modelled[4 * BLOCK_COUNT];

#define MODEL_MAX_BYTES (3 * MIB)
#define MODEL_MAX_REGIONS 8

static bool overlap(struct span a, struct span b)
{
    return a.size && a.start < b.start + b.size && b.start < a.start + a.size;
}

static size_t model_evict(void)
{
    for (;;) {
        size_t bytes = 0, count = 0;
        struct modelled *oldest = NULL;
        for (struct modelled *at = modelled; at < modelled + COUNT_OF(modelled); at++) {
            bytes += at->span.size;
            count += at->span.size > 0;
            if (at->span.size && !at->holders && (!oldest || at->last_put < oldest->last_put))
                oldest = at;
        }
        if (!oldest || (bytes <= MODEL_MAX_BYTES && count <= MODEL_MAX_REGIONS))
            return bytes;
        oldest->span.size = 0;
    }
}

// Drops the regions that overlap the span, and returns it grown to cover them.
static struct span model_drop(struct span span)
{
    uint64_t start = span.start, end = start + span.size;
    for (struct modelled *at = modelled; at < modelled + COUNT_OF(modelled); at++) {
        if (overlap(at->span, span)) {
            start = min_u64(start, at->span.start);
            end = max_u64(end, at->span.start + at->span.size);
            at->span.size = 0;
        }
    }
    return (struct span){start, end - start};
}

static struct modelled *model_hold(struct span span, bool *is_new)
{
    struct modelled *found = NULL, *unused = NULL;
    for (struct modelled *at = modelled; at < modelled + COUNT_OF(modelled); at++) {
        if (at->span.start <= span.start &&
            span.start + span.size <= at->span.start + at->span.size)
            found = at;
        if (!at->span.size && !at->holders)
            unused = at;
    }
    EXPECT(unused);
    *is_new = !found;
    if (!found)
        (found = unused)->span = model_drop(span);
    found->holders++;
    return found;
}

static void create_block(struct block *block, CUdeviceptr reserved)
{
    CUdeviceptr start = reserved;
    block->allocator = (enum allocator)random_below(&dice, ALLOCATOR_COUNT);
    size_t size = block->allocator == MAPPED ? 2 * MIB : 1 + random_size(&dice, 21);
    if (block->allocator == PLAIN)
        start = allocate(size);
    else if (block->allocator == MANAGED)
        OK(cuMemAllocManaged(&start, size, CU_MEM_ATTACH_GLOBAL));
    else if (block->allocator == PINNED)
        OK(cuMemAllocHost((void **)&start, size));
    else if (block->allocator == POOLED)
        OK(cuMemAllocAsync(&start, size, NULL));
    else
        map_new_memory(start, size);
    block->span = (struct span){start, size};
}

static void free_block(const struct block *block)
{
    if (block->allocator == PINNED)
        OK(cuMemFreeHost((void *)block->span.start));
    else if (block->allocator == POOLED)
        OK(cuMemFreeAsync(block->span.start, NULL) || cuStreamSynchronize(NULL));
    else if (block->allocator == MAPPED)
        OK(cuMemUnmap(block->span.start, block->span.size));
    else
        OK(cuMemFree(block->span.start));
    model_drop(block->span);
}

static void check_block(const struct block *block)
{
    static const enum culvert_mem_type types[] = {CULVERT_MEM_DEVICE, CULVERT_MEM_MANAGED,
                                                  CULVERT_MEM_PINNED, CULVERT_MEM_DEVICE,
                                                  CULVERT_MEM_DEVICE};
    uint64_t address = block->span.start + random_below(&dice, block->span.size + 1);
    enum culvert_mem_type type = checked_type(address);
    if (block->is_live && address < block->span.start + block->span.size)
        EXPECT(type == types[block->allocator]);
}

PROPERTY(caches_match_a_model)
{
    struct {
        const struct culvert_mem_region *region;
        struct modelled *model;
    } holds[HOLD_COUNT] = {0}, *held;
    create_cache(0, MODEL_MAX_BYTES, MODEL_MAX_REGIONS);
    CUdeviceptr reserved = reserve(BLOCK_COUNT * 2 * MIB);
    for (unsigned step = 1; step <= 3000; step++) {
        struct block *block = &blocks[random_below(&dice, BLOCK_COUNT)];
        held = &holds[random_below(&dice, HOLD_COUNT)];
        if (!block->is_live) {
            create_block(block, reserved + (size_t)(block - blocks) * 2 * MIB);
            block->is_live = true;
        } else if (random_below(&dice, 12) == 0) {
            free_block(block);
            block->is_live = false;
        } else if (held->region) {
            culvert_mem_rcache_put(held->region);
            held->region = NULL;
            held->model->holders--;
            held->model->last_put = step;
        } else {
            uint64_t offset = random_below(&dice, block->span.size);
            struct span span = {block->span.start + offset,
                                1 + random_below(&dice, block->span.size - offset)};
            unsigned before = card.registrations;
            bool is_new;
            held->region = hold(span.start, span.size);
            held->model = model_hold(span, &is_new);
            EXPECT(card.registrations == before + is_new);
            EXPECT((uintptr_t)held->region->start == held->model->span.start);
            EXPECT(held->region->size == held->model->span.size);
        }
        struct culvert_mem_stats stats;
        OK(culvert_mem_rcache_stats(cache, &stats));
        EXPECT(stats.bytes == model_evict());
        check_block(block);
        check_block(&blocks[random_below(&dice, BLOCK_COUNT)]);
    }
    for (held = holds; held < holds + HOLD_COUNT; held++)
        culvert_mem_rcache_put(held->region);
    destroy_cache();
}
