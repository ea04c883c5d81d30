// The registration cache.
#include <pthread.h>
#include <stdlib.h>

#include "base/range_index.h"
#include "base/spans.h"
#include "mem/idle_list.h"
#include "mem/ledger.h"
#include "mem/setup.h"

struct region {
    struct span span;
    struct culvert_mem_region shown;
    struct culvert_mem_rcache *cache;
    size_t holders;
    bool is_cached;     // in the index. Otherwise its last holder deregisters it
    bool is_registered; // until then, its only holder is the thread that registers it
    struct idle_link idle;
    struct region *next_doomed;
};

struct culvert_mem_rcache {
    struct culvert_mem_rcache_config config;
    bool has_events;
    // Guards what follows, and the regions. It is never held during a callback.
    pthread_mutex_t lock;
    pthread_cond_t registration_ended;
    struct range_index regions;
    struct idle_list idle;
    struct culvert_mem_stats stats;
    size_t holds;
};

static struct region *first_in(const struct culvert_mem_rcache *cache, struct span span)
{
    return (struct region *)range_index_first(&cache->regions, span.start, span_end(span));
}

// Takes a region out of the cache. If nobody holds it, it joins `doomed`.
static void retire(struct region *region, struct region **doomed)
{
    struct culvert_mem_rcache *cache = region->cache;
    range_index_remove(&cache->regions, &region->span);
    region->is_cached = false;
    cache->stats.entries--;
    cache->stats.bytes -= region->span.size;
    if (!region->holders) {
        idle_remove(&cache->idle, &region->idle);
        region->next_doomed = *doomed;
        *doomed = region;
    }
}

static size_t retire_all_in(struct culvert_mem_rcache *cache, struct span span,
                            struct region **doomed)
{
    size_t count = 0;
    for (struct region *at; (at = first_in(cache, span)); count++)
        retire(at, doomed);
    return count;
}

static void evict(struct culvert_mem_rcache *cache, struct region **doomed)
{
    while (cache->idle.oldest && (exceeds(cache->stats.bytes, cache->config.max_bytes) ||
                                  exceeds(cache->stats.entries, cache->config.max_regions))) {
        retire(OWNER_OF(cache->idle.oldest, struct region, idle), doomed);
        cache->stats.evictions++;
    }
}

static void unlock_and_deregister(struct culvert_mem_rcache *cache, struct region *doomed)
{
    // Once it is unlocked, another thread may destroy the cache.
    struct culvert_mem_rcache_config config = cache->config;
    pthread_mutex_unlock(&cache->lock);
    for (struct region *at; (at = doomed); free(at)) {
        doomed = at->next_doomed;
        config.deregister_region(config.user, &at->shown);
    }
}

// An allocation counts too: whatever was at its addresses is gone.
static void invalidate(void *user, enum culvert_mem_event event, void *start, size_t size)
{
    struct culvert_mem_rcache *cache = user;
    struct region *doomed = NULL;
    pthread_mutex_lock(&cache->lock);
    cache->stats.invalidations +=
        retire_all_in(cache, (struct span){(uintptr_t)start, size}, &doomed);
    unlock_and_deregister(cache, doomed);
}

enum culvert_mem_status culvert_mem_rcache_create(const struct culvert_mem_rcache_config *config,
                                                  struct culvert_mem_rcache **created)
{
    if (!config || !created || !config->register_region || !config->deregister_region)
        return FAIL_NULL("the configuration, its two callbacks and the output");
    if (config->alignment & (config->alignment - 1))
        return FAIL(CULVERT_MEM_INVALID, "the alignment is %zu; make it a power of two, or 0",
                    config->alignment);
    enum culvert_mem_status status = culvert_mem_init();
    if (status)
        return status;
    struct culvert_mem_rcache *cache = malloc(sizeof *cache);
    if (!cache)
        return FAIL_NO_MEMORY();
    *cache = (struct culvert_mem_rcache){.config = *config,
                                         .has_events = setup_once()->hooks,
                                         .lock = PTHREAD_MUTEX_INITIALIZER,
                                         .registration_ended = PTHREAD_COND_INITIALIZER};
    cache->config.alignment = max_u64(config->alignment, 1);
    if (cache->has_events && (status = culvert_mem_subscribe(invalidate, cache)))
        free(cache);
    else
        *created = cache;
    return status;
}

enum culvert_mem_status culvert_mem_rcache_destroy(struct culvert_mem_rcache *cache)
{
    if (!cache)
        return CULVERT_MEM_OK;
    pthread_mutex_lock(&cache->lock);
    size_t holds = cache->holds;
    pthread_mutex_unlock(&cache->lock);
    if (holds)
        return FAIL(CULVERT_MEM_BUSY,
                    "regions of the cache are still held (%zu); put them back first", holds);
    enum culvert_mem_status status =
        cache->has_events ? culvert_mem_unsubscribe(invalidate, cache) : CULVERT_MEM_OK;
    if (status)
        return status;
    invalidate(cache, CULVERT_MEM_RELEASING, NULL, ALL_ADDRESSES.size);
    pthread_cond_destroy(&cache->registration_ended);
    pthread_mutex_destroy(&cache->lock);
    free(cache);
    return CULVERT_MEM_OK;
}

// Holds the region that covers the span, if there is one. Called with the lock.
static struct region *hold_cached(struct culvert_mem_rcache *cache, struct span span)
{
    for (;;) {
        struct region *region = first_in(cache, span);
        if (!region || region->span.start > span.start || span_end(region->span) < span_end(span))
            return NULL;
        if (region->is_registered) {
            if (!region->holders++)
                idle_remove(&cache->idle, &region->idle);
            cache->holds++;
            cache->stats.hits++;
            return region;
        }
        pthread_cond_wait(&cache->registration_ended, &cache->lock);
    }
}

// Aligns the span, but not into a neighbour, which may be released on its own. Returns whether
// events will tell of the release of any part of it.
static bool widen(const struct culvert_mem_rcache *cache, struct span *span)
{
    uint64_t start = round_down(span->start, cache->config.alignment);
    uint64_t end = round_up(span_end(*span), cache->config.alignment);
    bool is_watched = cache->has_events;
    for (uint64_t at = span->start; at < span_end(*span);) {
        struct answer answer = {0};
        if (cache->has_events ? ledger_lookup(at, &answer) != CUDA_SUCCESS
                              : culvert_mem_query((void *)at, &answer.info) != CULVERT_MEM_OK)
            return false;
        if (answer.info.type == CULVERT_MEM_HOST) {
            is_watched = false;
            break;
        }
        is_watched = is_watched && answer.valid.size;
        struct span piece = answer.valid.size ? answer.valid : extent_of(&answer.info);
        if (at == span->start)
            start = max_u64(start, piece.start);
        at = span_end(piece);
        if (at >= span_end(*span))
            end = min_u64(end, at);
    }
    *span = span_between(start, end);
    return is_watched;
}

// The new region replaces those that it overlaps, and covers them too if the limit allows.
static void insert(struct region *region, struct region **doomed)
{
    struct culvert_mem_rcache *cache = region->cache;
    struct span merged = region->span;
    for (struct region *old; (old = first_in(cache, region->span));) {
        merged = span_union(merged, old->span);
        retire(old, doomed);
    }
    if (!exceeds(merged.size, cache->config.max_bytes))
        region->span = merged;
    region->is_cached = range_index_add(&cache->regions, &region->span);
    if (region->is_cached) {
        cache->stats.entries++;
        cache->stats.bytes += region->span.size;
        evict(cache, doomed);
    }
}

// The region is in the index already, so a release during the callback is not missed.
static enum culvert_mem_status register_region(struct region *region)
{
    struct culvert_mem_rcache *cache = region->cache;
    struct span span = region->span;
    region->shown = (struct culvert_mem_region){(void *)span.start, span.size, NULL};
    int refusal = cache->config.register_region(cache->config.user, &region->shown);
    struct region *none = NULL;
    pthread_mutex_lock(&cache->lock);
    region->is_registered = !refusal;
    if (refusal && region->is_cached)
        retire(region, &none);
    cache->holds -= refusal != 0;
    cache->stats.misses += !refusal;
    pthread_cond_broadcast(&cache->registration_ended);
    pthread_mutex_unlock(&cache->lock);
    return refusal ? FAIL(CULVERT_MEM_REGISTER_FAILED,
                          "register_region returned %d for %zu bytes at %p", refusal, span.size,
                          (void *)span.start)
                   : CULVERT_MEM_OK;
}

static enum culvert_mem_status hold_new(struct culvert_mem_rcache *cache, struct span wanted,
                                        struct region **held)
{
    struct region *region = malloc(sizeof *region), *doomed = NULL;
    if (!region)
        return FAIL_NO_MEMORY();
    *region = (struct region){.span = wanted, .cache = cache, .holders = 1};
    bool is_watched = widen(cache, &region->span);
    pthread_mutex_lock(&cache->lock);
    *held = hold_cached(cache, wanted); // another thread may have been first
    cache->holds += !*held;
    if (!*held && is_watched && !exceeds(region->span.size, cache->config.max_bytes))
        insert(region, &doomed);
    unlock_and_deregister(cache, doomed);
    enum culvert_mem_status status = *held ? CULVERT_MEM_OK : register_region(region);
    if (*held || status)
        free(region);
    else
        *held = region;
    return status;
}

enum culvert_mem_status culvert_mem_rcache_get(struct culvert_mem_rcache *cache,
                                               const void *address, size_t size,
                                               const struct culvert_mem_region **region)
{
    struct span span = {(uintptr_t)address, size};
    if (!cache || !region)
        return FAIL_NULL("the cache and the output");
    if (span_end(span) <= span.start || round_up(span_end(span), cache->config.alignment) == 0)
        return FAIL(CULVERT_MEM_INVALID,
                    "cannot register %zu bytes at %p; give a range that is not empty and does not "
                    "wrap around",
                    size, address);
    pthread_mutex_lock(&cache->lock);
    struct region *held = hold_cached(cache, span);
    pthread_mutex_unlock(&cache->lock);
    enum culvert_mem_status status = held ? CULVERT_MEM_OK : hold_new(cache, span, &held);
    if (!status)
        *region = &held->shown;
    return status;
}

void culvert_mem_rcache_put(const struct culvert_mem_region *shown)
{
    if (!shown)
        return;
    struct region *region = OWNER_OF(shown, struct region, shown), *doomed = NULL;
    struct culvert_mem_rcache *cache = region->cache;
    pthread_mutex_lock(&cache->lock);
    cache->holds--;
    if (--region->holders == 0 && region->is_cached) {
        idle_add(&cache->idle, &region->idle);
        evict(cache, &doomed);
    } else if (!region->holders) {
        doomed = region;
    }
    unlock_and_deregister(cache, doomed);
}

enum culvert_mem_status culvert_mem_rcache_stats(struct culvert_mem_rcache *cache,
                                                 struct culvert_mem_stats *stats)
{
    if (!cache || !stats)
        return FAIL_NULL("the cache and the output");
    pthread_mutex_lock(&cache->lock);
    *stats = cache->stats;
    pthread_mutex_unlock(&cache->lock);
    return CULVERT_MEM_OK;
}
