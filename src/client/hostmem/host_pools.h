// Stream-ordered pools of host memory. The driver would map one in the worker only, so they are the
// client's own: a pool is a memory file, and each of its blocks is pinned memory. Another process
// on this machine shares the pool by mapping blocks of the same file.
#pragma once
#include "client/hostmem/host_files.h"

// What stays the same for every process that has the pool.
struct host_pool_terms {
    uint64_t magic;
    uint64_t id;
    uint64_t max_size; // or zero
    int32_t numa_node;
};

struct host_pool {
    struct host_pool *next;
    CUmemoryPool handle; // never reused
    struct host_pool_terms terms;
    int file;
    uint64_t file_size;
    bool is_exportable, is_imported, is_default, is_current, is_destroyed;
    struct host_block *blocks; // in the order of their offsets, unless they are imported
    uint64_t reserved, used, most_reserved, most_used, release_threshold;
    int reuse_options[CU_MEMPOOL_ATTR_RELEASE_THRESHOLD]; // by attribute
    struct host_access access;
};

static inline bool is_host_pool(CUmemoryPool handle)
{
    return (uintptr_t)handle - FIRST_PLACEHOLDER < TIB;
}

// These need host_files_lock.
extern struct host_pool *host_pools;
struct host_pool *host_pool_find(CUmemoryPool handle);
CUresult host_pool_create(struct host_pool **made, int numa_node, uint64_t max_size);
void host_pool_destroy(struct host_pool *pool);

// CUDA_ERROR_NOT_FOUND if the descriptor is not that of a host pool.
CUresult host_pool_import(struct host_pool **made, int descriptor);

// The current context pins a block that is new.
CUresult host_pool_allocate(struct host_pool *pool, CUdeviceptr *start, size_t size,
                            CUstream stream);
CUresult host_pool_import_block(struct host_pool *pool, CUdeviceptr *start,
                                const CUmemPoolPtrExportData *data);

// Unpinning waits for the GPU, so this does nothing while any work is outstanding.
void host_pool_trim(struct host_pool *pool, uint64_t kept);

// The rest take the lock themselves.
bool is_from_host_pool(CUdeviceptr address);
CUresult host_pool_export_block(CUmemPoolPtrExportData *data, CUdeviceptr start);

// Behind the stream's work, or with a null `stream` at once.
CUresult host_pool_free(CUdeviceptr start, const CUstream *stream);

// Trims each pool to its threshold, if `result` says that the wait succeeded. Returns that.
CUresult host_pools_after_wait(CUresult result);
