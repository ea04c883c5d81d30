// The mappings of other processes' memory, by context, exporter and the exporter's address. It
// needs no hooks: handles tell of reused addresses, and context ids of reused contexts.
#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/handle_map.h"
#include "base/range_index.h"
#include "base/spans.h"
#include "mem/driver.h"
#include "mem/idle_list.h"
#include "mem/ipc_handle.h"

#define DEFAULT_MAX_MAPPINGS 1024
#define REMEMBERED_DEVICES 64
#define FIRST_PAUSE_NS (250 * NS_PER_US)
#define LAST_PAUSE_NS (512 * NS_PER_MS) // so the pauses add up to a second

struct importer {
    CUcontext context;
    unsigned long long context_id;
    CUdevice device;         // set by the first open
    struct handle_map peers; // by exporter
    struct idle_list idle;
    size_t mappings;
    size_t bytes;
};

struct peer {
    uint64_t exporter;
    struct range_index mappings;
    uint8_t access[REMEMBERED_DEVICES]; // by the exporter's device
};

// Callers know it as a culvert_mem_ipc_mapping.
struct mapping {
    struct span exported;
    uint64_t exporter;
    uint64_t buffer_id;
    uint64_t sequence;
    CUcontext context;
    unsigned long long context_id;
    CUdeviceptr address; // zero while it is being opened, by its only holder
    size_t holders;
    struct importer *importer; // NULL once out of the cache: then its last holder closes it
    struct peer *peer;
    struct idle_link idle; // in its importer's list, or in `closing`
    struct mapping *next_doomed;
};

// Guards what follows, and all that it leads to. It is never held during a call of the driver.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t driver_returned = PTHREAD_COND_INITIALIZER;
static struct handle_map importers; // by context
static struct idle_list closing;
static struct culvert_mem_stats stats;
static size_t max_mappings = DEFAULT_MAX_MAPPINGS, max_bytes;

static struct mapping own_memory; // stands for this process's handles, which need no mapping

struct context {
    CUcontext handle;
    unsigned long long id;
};

// What a sweep over the peers works on.
struct sweep {
    uint64_t exporter; // zero for all
    bool held_too;
    struct mapping **doomed;
};

static struct mapping *first_in(const struct peer *peer, struct span span)
{
    return (struct mapping *)range_index_first(&peer->mappings, span.start, span_end(span));
}

// The caller's unlock_and_close will close it.
static void doom(struct mapping *mapping, struct mapping **doomed)
{
    idle_add(&closing, &mapping->idle);
    mapping->next_doomed = *doomed;
    *doomed = mapping;
}

// Takes a mapping out of the cache. If nobody holds it, it joins `doomed`.
static void retire(struct importer *importer, struct mapping *mapping, struct mapping **doomed)
{
    range_index_remove(&mapping->peer->mappings, &mapping->exported);
    mapping->importer = NULL;
    importer->mappings--;
    importer->bytes -= mapping->exported.size;
    stats.entries--;
    stats.bytes -= mapping->exported.size;
    if (!mapping->holders) {
        idle_remove(&importer->idle, &mapping->idle);
        doom(mapping, doomed);
    }
}

static void evict(struct importer *importer, struct mapping **doomed)
{
    while (importer->idle.oldest &&
           (exceeds(importer->mappings, max_mappings) || exceeds(importer->bytes, max_bytes))) {
        retire(importer, OWNER_OF(importer->idle.oldest, struct mapping, idle), doomed);
        stats.evictions++;
    }
}

static void retire_peers_mappings(struct peer *peer, bool held_too, struct mapping **doomed)
{
    uint64_t from = 0;
    for (struct mapping *at; (at = first_in(peer, span_between(from, UINT64_MAX)));) {
        from = span_end(at->exported);
        if (held_too || !at->holders)
            retire(at->importer, at, doomed);
    }
}

static bool flush_peer(void *value, void *argument)
{
    struct peer *peer = value;
    const struct sweep *sweep = argument;
    if (sweep->exporter && sweep->exporter != peer->exporter)
        return false;
    retire_peers_mappings(peer, sweep->held_too, sweep->doomed);
    memset(peer->access, CULVERT_MEM_ACCESS_UNKNOWN, sizeof peer->access);
    if (first_in(peer, ALL_ADDRESSES))
        return false;
    free(peer);
    return true;
}

// A context that has ended took its mappings with it, and their addresses may be another's now.
static void close_mapping(const struct mapping *mapping)
{
    unsigned long long id;
    CUcontext popped;
    if (!driver.context_id(mapping->context, &id) && id == mapping->context_id &&
        !driver.push_context(mapping->context)) {
        driver.ipc_close(mapping->address);
        driver.pop_context(&popped);
    }
}

static void unlock_and_close(struct mapping *doomed)
{
    pthread_mutex_unlock(&lock);
    for (struct mapping *at; (at = doomed); free(at)) {
        doomed = at->next_doomed;
        close_mapping(at);
        pthread_mutex_lock(&lock);
        idle_remove(&closing, &at->idle);
        pthread_cond_broadcast(&driver_returned);
        pthread_mutex_unlock(&lock);
    }
}

// An open that overtook the close of the same memory could be given the address that is going away.
static void await_closes(const struct mapping *mapping)
{
    pthread_mutex_lock(&lock);
    for (const struct idle_link *link = closing.oldest; link;) {
        const struct mapping *other = OWNER_OF(link, struct mapping, idle);
        link = link->newer;
        if (other->exporter == mapping->exporter &&
            spans_overlap(other->exported, mapping->exported)) {
            pthread_cond_wait(&driver_returned, &lock);
            link = closing.oldest;
        }
    }
    pthread_mutex_unlock(&lock);
}

static enum culvert_mem_status find_context(struct context *context)
{
    CUresult result = driver.current_context(&context->handle);
    if (!result && !context->handle)
        result = CUDA_ERROR_INVALID_CONTEXT;
    if (!result)
        result = driver.context_id(context->handle, &context->id);
    return result ? driver_failed("finding the current context", result) : CULVERT_MEM_OK;
}

// Adds a zeroed value if the key has none. NULL if memory ran out.
static void *get_or_add(struct handle_map *map, uint64_t key, size_t size)
{
    void *value = handle_map_get(map, key);
    if (!value && (value = calloc(1, size)) && !handle_map_put(map, key, value)) {
        free(value);
        return NULL;
    }
    return value;
}

static struct importer *importer_for(struct context context, struct mapping **doomed)
{
    struct importer *importer = get_or_add(&importers, (uintptr_t)context.handle, sizeof *importer);
    if (importer && (!importer->context || importer->context_id != context.id)) {
        handle_map_sweep(&importer->peers, flush_peer, &(struct sweep){0, true, doomed});
        importer->context = context.handle;
        importer->context_id = context.id;
    }
    return importer;
}

// Finds the handle's mapping and retires those that it shows to be freed. False if a later handle
// has shown this one to be.
static bool find_mapping(struct peer *peer, const struct culvert_mem_ipc_handle *handle,
                         struct mapping **found, struct mapping **doomed)
{
    struct span exported = {handle->base, handle->size};
    while ((*found = first_in(peer, exported))) {
        struct mapping *at = *found;
        if (at->buffer_id == handle->buffer_id && at->exported.start == exported.start &&
            at->exported.size == exported.size)
            break;
        if (at->sequence > handle->sequence)
            return false;
        retire(at->importer, at, doomed);
        stats.invalidations++;
    }
    return true;
}

static struct mapping *add_mapping(struct importer *importer, struct peer *peer,
                                   const struct culvert_mem_ipc_handle *handle)
{
    struct mapping *mapping = malloc(sizeof *mapping);
    if (!mapping)
        return NULL;
    *mapping = (struct mapping){.exported = {handle->base, handle->size},
                                .exporter = handle->exporter,
                                .buffer_id = handle->buffer_id,
                                .sequence = handle->sequence,
                                .context = importer->context,
                                .context_id = importer->context_id,
                                .holders = 1,
                                .importer = importer,
                                .peer = peer};
    if (!range_index_add(&peer->mappings, &mapping->exported)) {
        free(mapping);
        return NULL;
    }
    importer->mappings++;
    importer->bytes += handle->size;
    stats.entries++;
    stats.bytes += handle->size;
    return mapping;
}

// Holds the handle's mapping. If it has no address, the caller is to open it. Called with the lock.
static enum culvert_mem_status hold(struct context context,
                                    const struct culvert_mem_ipc_handle *handle,
                                    struct mapping **held, struct mapping **doomed)
{
    for (;; pthread_cond_wait(&driver_returned, &lock)) {
        struct importer *importer = importer_for(context, doomed);
        struct peer *peer =
            importer ? get_or_add(&importer->peers, handle->exporter, sizeof *peer) : NULL;
        if (!peer)
            return FAIL_NO_MEMORY();
        peer->exporter = handle->exporter;
        if (!find_mapping(peer, handle, held, doomed))
            return ipc_handle_fail_stale(handle);
        if (!*held) {
            *held = add_mapping(importer, peer, handle);
            evict(importer, doomed);
            return *held ? CULVERT_MEM_OK : FAIL_NO_MEMORY();
        }
        if ((*held)->address) {
            if (!(*held)->holders++)
                idle_remove(&importer->idle, &(*held)->idle);
            stats.hits++;
            return CULVERT_MEM_OK;
        }
    }
}

// The driver refuses while an open or close of the same memory runs, as one from outside the cache
// may, and while a mapping of freed memory lies in the way. The second try is for the first cause
// alone, since the remedy for the other costs the exporter's unused mappings.
static CUresult open_patiently(const struct mapping *mapping, const unsigned char *bytes,
                               CUdeviceptr *address)
{
    CUipcMemHandle handle;
    memcpy(&handle, bytes, sizeof handle);
    for (long pause = FIRST_PAUSE_NS;; pause *= 2) {
        CUresult result = driver.ipc_open(address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
        if (result != CUDA_ERROR_ALREADY_MAPPED || pause > LAST_PAUSE_NS)
            return result;
        struct mapping *doomed = NULL;
        pthread_mutex_lock(&lock);
        if (pause > FIRST_PAUSE_NS && mapping->importer)
            retire_peers_mappings(mapping->peer, false, &doomed);
        unlock_and_close(doomed);
        nanosleep(&(struct timespec){.tv_nsec = pause}, NULL);
    }
}

struct rivalry {
    const struct mapping *mapping;
    bool found;
};

static bool note_rival(void *value, void *argument)
{
    const struct importer *other = value;
    struct rivalry *rivalry = argument;
    const struct importer *own = rivalry->mapping->importer;
    const struct peer *peer = handle_map_get(&other->peers, rivalry->mapping->exporter);
    if (other != own && other->device == own->device && peer && first_in(peer, ALL_ADDRESSES))
        rivalry->found = true;
    return false;
}

// The driver lets only one context of a device open a process's memory.
static bool has_rival_context(const struct mapping *mapping)
{
    struct rivalry rivalry = {mapping, false};
    handle_map_sweep(&importers, note_rival, &rivalry);
    return rivalry.found;
}

// Other errors are about this process, or pass.
static bool is_about_the_peer(CUresult result)
{
    return result == CUDA_ERROR_PEER_ACCESS_UNSUPPORTED || result == CUDA_ERROR_INVALID_DEVICE ||
           result == CUDA_ERROR_NOT_SUPPORTED || result == CUDA_ERROR_NOT_PERMITTED ||
           result == CUDA_ERROR_INVALID_HANDLE || result == CUDA_ERROR_INVALID_VALUE;
}

// One bad handle does not count against a peer whose memory has been opened.
static void learn_access(struct peer *peer, int device, CUresult result)
{
    if (device < REMEMBERED_DEVICES && !result)
        peer->access[device] = CULVERT_MEM_ACCESS_YES;
    else if (device < REMEMBERED_DEVICES && !peer->access[device] && is_about_the_peer(result))
        peer->access[device] = CULVERT_MEM_ACCESS_NO;
}

static enum culvert_mem_status open_mapping(struct mapping *mapping,
                                            const struct culvert_mem_ipc_handle *handle)
{
    CUdeviceptr address = 0;
    await_closes(mapping);
    CUresult result = open_patiently(mapping, handle->driver_handle, &address);
    struct mapping *none = NULL;
    CUdevice device = 0;
    driver.current_device(&device);
    bool has_rival = false;
    pthread_mutex_lock(&lock);
    if (mapping->importer) {
        mapping->importer->device = device;
        has_rival = result == CUDA_ERROR_INVALID_HANDLE && has_rival_context(mapping);
        if (!has_rival)
            learn_access(mapping->peer, handle->device, result);
    }
    if (!result) {
        mapping->address = address;
        stats.misses++;
    } else if (mapping->importer) {
        retire(mapping->importer, mapping, &none);
    }
    pthread_cond_broadcast(&driver_returned);
    pthread_mutex_unlock(&lock);
    if (has_rival)
        return FAIL(CULVERT_MEM_BUSY,
                    "another context of this device has the exporter's memory open, and the driver "
                    "allows only one; use that context, or flush the cache in it");
    if (result == CUDA_ERROR_ALREADY_MAPPED)
        return FAIL(CULVERT_MEM_BUSY, "another mapping of the exporter's memory is in the way; put "
                                      "back those of memory that it has freed, and try again");
    return result ? driver_failed("cuIpcOpenMemHandle", result) : CULVERT_MEM_OK;
}

static enum culvert_mem_status get_foreign(const struct culvert_mem_ipc_handle *handle,
                                           struct mapping **held)
{
    struct context context;
    struct mapping *doomed = NULL;
    enum culvert_mem_status status = find_context(&context);
    if (status)
        return status;
    pthread_mutex_lock(&lock);
    status = hold(context, handle, held, &doomed);
    unlock_and_close(doomed);
    if (!status && !(*held)->address && (status = open_mapping(*held, handle)))
        free(*held);
    return status;
}

enum culvert_mem_status culvert_mem_ipc_get(const struct culvert_mem_ipc_handle *handle,
                                            struct culvert_mem_ipc_mapping **mapping,
                                            void **address)
{
    if (!mapping || !address)
        return FAIL_NULL("the outputs");
    struct mapping *held = &own_memory;
    enum culvert_mem_status status = ipc_handle_check(handle);
    if (!status)
        status =
            ipc_handle_is_own(handle) ? ipc_handle_check_own(handle) : get_foreign(handle, &held);
    if (status)
        return status;
    *mapping = (struct culvert_mem_ipc_mapping *)held;
    *address =
        (void *)(uintptr_t)((held == &own_memory ? handle->base : held->address) + handle->offset);
    return CULVERT_MEM_OK;
}

void culvert_mem_ipc_put(struct culvert_mem_ipc_mapping *held)
{
    struct mapping *mapping = (struct mapping *)held;
    if (!mapping || mapping == &own_memory)
        return;
    struct mapping *doomed = NULL;
    pthread_mutex_lock(&lock);
    if (--mapping->holders == 0 && mapping->importer) {
        idle_add(&mapping->importer->idle, &mapping->idle);
        evict(mapping->importer, &doomed);
    } else if (!mapping->holders) {
        doom(mapping, &doomed);
    }
    unlock_and_close(doomed);
}

enum culvert_mem_status culvert_mem_ipc_flush(const struct culvert_mem_ipc_handle *handle)
{
    struct context context;
    enum culvert_mem_status status = handle ? ipc_handle_check(handle) : ipc_require_driver();
    if (status || (status = find_context(&context)))
        return status;
    struct mapping *doomed = NULL;
    pthread_mutex_lock(&lock);
    struct importer *importer = importer_for(context, &doomed);
    if (importer)
        handle_map_sweep(&importer->peers, flush_peer,
                         &(struct sweep){handle ? handle->exporter : 0, false, &doomed});
    unlock_and_close(doomed);
    return CULVERT_MEM_OK;
}

void culvert_mem_ipc_set_limits(size_t mappings, size_t bytes)
{
    pthread_mutex_lock(&lock);
    max_mappings = mappings;
    max_bytes = bytes;
    pthread_mutex_unlock(&lock);
}

enum culvert_mem_status culvert_mem_ipc_stats(struct culvert_mem_stats *copy)
{
    if (!copy)
        return FAIL_NULL("the output");
    pthread_mutex_lock(&lock);
    *copy = stats;
    pthread_mutex_unlock(&lock);
    return CULVERT_MEM_OK;
}

enum culvert_mem_access culvert_mem_ipc_access(const struct culvert_mem_ipc_handle *handle)
{
    struct context context;
    if (ipc_handle_check(handle) || find_context(&context))
        return CULVERT_MEM_ACCESS_UNKNOWN;
    if (ipc_handle_is_own(handle))
        return CULVERT_MEM_ACCESS_YES;
    pthread_mutex_lock(&lock);
    const struct importer *importer = handle_map_get(&importers, (uintptr_t)context.handle);
    const struct peer *peer = importer && importer->context_id == context.id
                                  ? handle_map_get(&importer->peers, handle->exporter)
                                  : NULL;
    enum culvert_mem_access access = peer && handle->device < REMEMBERED_DEVICES
                                         ? peer->access[handle->device]
                                         : CULVERT_MEM_ACCESS_UNKNOWN;
    pthread_mutex_unlock(&lock);
    return access;
}

// The mapping stays in the cache: closing it could take the memory from under another thread.
enum culvert_mem_access culvert_mem_ipc_probe(const struct culvert_mem_ipc_handle *handle)
{
    enum culvert_mem_access access = culvert_mem_ipc_access(handle);
    if (access != CULVERT_MEM_ACCESS_UNKNOWN)
        return access;
    struct culvert_mem_ipc_mapping *mapping;
    void *address;
    if (culvert_mem_ipc_get(handle, &mapping, &address))
        return culvert_mem_ipc_access(handle);
    culvert_mem_ipc_put(mapping);
    return CULVERT_MEM_ACCESS_YES;
}
