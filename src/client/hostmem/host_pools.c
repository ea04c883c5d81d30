#include "client/hostmem/host_pools.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/hostmem/pinned.h"
#include "client/rpc/connection.h"
#include "client/state/captures.h"
#include "os/shared_file.h"

#define POOL_MAGIC 0x70747265766c7563ULL // "culvertp"
#define FILE_BYTES TIB                   // its holes cost nothing
#define FIRST_OFFSET PAGE_BYTES          // the terms come before it

// What another process needs to map a block.
struct block_name {
    uint64_t pool_id;
    uint64_t serial; // differs for each set of pages that has been at the offset
    struct span in_file;
};

_Static_assert(sizeof(struct block_name) <= sizeof(CUmemPoolPtrExportData), "it is exported");

struct host_block {
    struct host_block *next;
    struct block_name name;
    CUdeviceptr start;
    uint64_t used; // zero once it has been freed

    // Until it is known that the work before its free has finished.
    bool is_busy;
    CUstream stream;
    uint64_t stream_key;
};

struct host_pool *host_pools;

static atomic_bool any_was_made;
static _Atomic size_t freed_count;

struct host_pool *host_pool_find(CUmemoryPool handle)
{
    struct host_pool *pool = host_pools;
    while (pool && (pool->handle != handle || pool->is_destroyed))
        pool = pool->next;
    return pool;
}

// It takes over the file.
static CUresult add_pool(struct host_pool **made, int file, struct host_pool_terms terms)
{
    static uint64_t serial;
    struct stat facts;
    struct host_pool *pool = file >= 0 && fstat(file, &facts) == 0 ? malloc(sizeof *pool) : NULL;
    if (!pool) {
        close(file);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *pool =
        (struct host_pool){.next = host_pools,
                           .handle = (CUmemoryPool)(FIRST_PLACEHOLDER + ++serial * sizeof(void *)),
                           .terms = terms,
                           .file = file,
                           .file_size = (uint64_t)facts.st_size};
    for (size_t i = 0; i < COUNT_OF(pool->reuse_options); i++)
        pool->reuse_options[i] = true;
    any_was_made = true;
    *made = host_pools = pool;
    return CUDA_SUCCESS;
}

CUresult host_pool_create(struct host_pool **made, int numa_node, uint64_t max_size)
{
    struct host_pool_terms terms = {.magic = POOL_MAGIC,
                                    .max_size =
                                        round_up(min_u64(max_size, FILE_BYTES), HUGE_PAGE_BYTES),
                                    .numa_node = numa_node};
    uint64_t size = min_u64(FILE_BYTES, shared_file_size_limit());
    if (getrandom(&terms.id, sizeof terms.id, 0) != sizeof terms.id)
        return CUDA_ERROR_OPERATING_SYSTEM;
    return add_pool(made, host_file_create(size, numa_node, &terms, sizeof terms), terms);
}

CUresult host_pool_import(struct host_pool **made, int descriptor)
{
    struct host_pool_terms terms;
    if (!host_file_read_header(descriptor, POOL_MAGIC, &terms, sizeof terms))
        return CUDA_ERROR_NOT_FOUND;
    CUresult result = add_pool(made, fcntl(descriptor, F_DUPFD_CLOEXEC, 0), terms);
    if (!result)
        (*made)->is_imported = true;
    return result;
}

// A handle may come to name another stream, or another context's default one. Needs the state lock.
static uint64_t key_of(CUstream stream)
{
    return hash_word(hash_word(0, stream_identity(stream)), clocks.scopes[SCOPE_STREAM]);
}

// Returns whether unpinning would neither wait nor spoil a capture.
static bool note_finished_frees(const struct host_pool *pool)
{
    state_lock();
    bool all_is_idle = all_is_idle_except(NULL);
    for (struct host_block *block = pool->blocks; block; block = block->next) {
        const struct stream *stream = block->is_busy && block->stream_key == key_of(block->stream)
                                          ? stream_find(block->stream)
                                          : NULL;
        block->is_busy &= !all_is_idle && !(stream && stream_is_idle(stream));
    }
    bool may_unpin = all_is_idle && !captures_are_open();
    state_unlock();
    return may_unpin;
}

static void give_back(const struct host_pool *pool, struct span in_file)
{
    if (!pool->is_imported)
        fallocate(pool->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)in_file.start,
                  (off_t)in_file.size);
}

static void release(struct host_pool *pool, struct host_block **link)
{
    struct host_block *block = *link;
    struct allocation record;
    if (allocation_describe(block->start, &record) && allocation_take(&record))
        pinned_free(&record);
    give_back(pool, block->name.in_file);
    pool->reserved -= block->name.in_file.size;
    freed_count--;
    *link = block->next;
    free(block);
}

void host_pool_trim(struct host_pool *pool, uint64_t kept)
{
    if (pool->reserved <= kept || this_thread.in_callback || !note_finished_frees(pool))
        return;
    for (struct host_block **link = &pool->blocks; *link;) {
        if (!(*link)->used && pool->reserved - (*link)->name.in_file.size >= kept)
            release(pool, link);
        else
            link = &(*link)->next;
    }
}

static void trim_all(bool only_destroyed)
{
    for (struct host_pool **link = &host_pools, *pool; (pool = *link);) {
        if (pool->is_destroyed || !only_destroyed)
            host_pool_trim(pool, pool->is_destroyed ? 0 : pool->release_threshold);
        if (pool->is_destroyed && !pool->blocks) {
            *link = pool->next;
            close(pool->file);
            free(pool);
        } else {
            link = &pool->next;
        }
    }
}

void host_pool_destroy(struct host_pool *pool)
{
    pool->is_destroyed = true;
    trim_all(true);
}

static CUresult hand_out(struct host_pool *pool, struct host_block *block, uint64_t size,
                         CUdeviceptr *start)
{
    freed_count--;
    pool->used += block->used = size;
    pool->most_used = max_u64(pool->most_used, pool->used);
    *start = block->start;
    return CUDA_SUCCESS;
}

// It starts as a freed one.
static CUresult add_block(struct host_pool *pool, struct host_block **link, struct block_name name)
{
    struct host_block *block = malloc(sizeof *block);
    void *start = NULL;
    struct allocation wanted = {.span.size = name.in_file.size, .host_pool = pool->handle};
    struct file_part part = {pool->file, name.in_file.start, pool->is_imported};
    CUresult result =
        block ? pinned_allocate_from_file(&start, wanted, part) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result) {
        give_back(pool, name.in_file);
        free(block);
        return result;
    }
    *block = (struct host_block){.next = *link, .name = name, .start = (uintptr_t)start};
    *link = block;
    freed_count++;
    pool->reserved += name.in_file.size;
    pool->most_reserved = max_u64(pool->most_reserved, pool->reserved);
    return CUDA_SUCCESS;
}

// The smallest that fits. Blocks are not split, so one that is much too large is left for a larger
// allocation.
static struct host_block *find_freed(const struct host_pool *pool, uint64_t least, uint64_t most,
                                     CUstream stream)
{
    struct host_block *best = NULL;
    note_finished_frees(pool);
    state_lock();
    uint64_t key = key_of(stream);
    state_unlock();
    for (struct host_block *at = pool->blocks; at; at = at->next) {
        uint64_t size = at->name.in_file.size;
        if (!at->used && size >= least && size <= most && (!at->is_busy || at->stream_key == key)) {
            best = at;
            most = size - 1;
        }
    }
    return best;
}

static CUresult grow(struct host_pool *pool, uint64_t size, struct host_block **made)
{
    static uint64_t serial;
    uint64_t alignment = size < HUGE_PAGE_BYTES ? PAGE_BYTES : HUGE_PAGE_BYTES;
    uint64_t offset = round_up(FIRST_OFFSET, alignment);
    struct host_block **link = &pool->blocks;
    for (; *link && (*link)->name.in_file.start < offset + size; link = &(*link)->next)
        offset = round_up(span_end((*link)->name.in_file), alignment);
    if (offset + size > pool->file_size ||
        (pool->terms.max_size && pool->reserved + size > pool->terms.max_size))
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result =
        add_block(pool, link, (struct block_name){pool->terms.id, ++serial, {offset, size}});
    *made = result ? NULL : *link;
    return result;
}

CUresult host_pool_allocate(struct host_pool *pool, CUdeviceptr *start, size_t size,
                            CUstream stream)
{
    if (size > pool->file_size)
        return CUDA_ERROR_OUT_OF_MEMORY;
    uint64_t pages = round_up(size, PAGE_BYTES);
    struct host_block *block = find_freed(pool, pages, pages + pages / 4, stream);
    CUresult result = block ? CUDA_SUCCESS : grow(pool, pages, &block);
    if (result == CUDA_ERROR_OUT_OF_MEMORY && freed_count) {
        host_pool_trim(pool, 0);
        block = find_freed(pool, pages, UINT64_MAX, stream);
        result = block ? CUDA_SUCCESS : grow(pool, pages, &block);
    }
    return result ? result : hand_out(pool, block, size, start);
}

CUresult host_pool_import_block(struct host_pool *pool, CUdeviceptr *start,
                                const CUmemPoolPtrExportData *data)
{
    struct block_name name;
    memcpy(&name, data, sizeof name);
    struct span part = name.in_file;
    if (!pool->is_imported || name.pool_id != pool->terms.id || !part.size ||
        (part.start | part.size) % PAGE_BYTES || part.start < FIRST_OFFSET ||
        part.start > pool->file_size || part.size > pool->file_size - part.start)
        return CUDA_ERROR_INVALID_VALUE;
    struct host_block **link = &pool->blocks;
    while (*link && memcmp(&(*link)->name, &name, sizeof name) != 0)
        link = &(*link)->next;
    CUresult result = *link ? CUDA_SUCCESS : add_block(pool, link, name);
    if (result || !(*link)->used)
        return result ? result : hand_out(pool, *link, part.size, start);
    *start = (*link)->start;
    return CUDA_SUCCESS;
}

// The one that is in use and starts there, or null.
static struct host_block *block_at(CUdeviceptr address, struct host_pool **owner)
{
    for (*owner = host_pools; *owner; *owner = (*owner)->next)
        for (struct host_block *block = (*owner)->blocks; block; block = block->next)
            if (block->used && block->start == address)
                return block;
    return NULL;
}

bool is_from_host_pool(CUdeviceptr address)
{
    struct allocation found;
    return any_was_made && !connection_check() && allocation_describe(address, &found) &&
           found.host_pool;
}

CUresult host_pool_export_block(CUmemPoolPtrExportData *data, CUdeviceptr start)
{
    struct host_pool *pool;
    pthread_mutex_lock(&host_files_lock);
    const struct host_block *block = block_at(start, &pool);
    bool is_valid = block && pool->is_exportable;
    if (is_valid)
        memcpy(memset(data, 0, sizeof *data), &block->name, sizeof block->name);
    pthread_mutex_unlock(&host_files_lock);
    return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static void note_free_in(struct host_block *block, CUstream stream)
{
    block->stream = stream_is_legacy(stream)       ? CU_STREAM_LEGACY
                    : stream_is_per_thread(stream) ? CU_STREAM_PER_THREAD
                                                   : stream;
    state_lock();
    block->stream_key = key_of(stream);
    state_unlock();
}

CUresult host_pool_free(CUdeviceptr start, const CUstream *stream)
{
    struct host_pool *pool;
    pthread_mutex_lock(&host_files_lock);
    struct host_block *block = block_at(start, &pool);
    CUresult result = block ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    if (block) {
        pool->used -= block->used;
        block->used = 0;
        freed_count++;
        if ((block->is_busy = stream))
            note_free_in(block, *stream);
        trim_all(true);
    }
    pthread_mutex_unlock(&host_files_lock);
    return result;
}

CUresult host_pools_after_wait(CUresult result)
{
    if (result || !freed_count)
        return result;
    pthread_mutex_lock(&host_files_lock);
    trim_all(false);
    pthread_mutex_unlock(&host_files_lock);
    return result;
}
