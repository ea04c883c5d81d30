// Memory from cuMemCreate lives until it is both released and unmapped. Its maker pays for it.
#include <stdlib.h>

#include "base/range_index.h"
#include "worker/quota_parts.h"

struct physical {
    CUmemGenericAllocationHandle handle;
    uint64_t size;
    unsigned unreleased; // by cuMemCreate and cuMemRetainAllocationHandle
    unsigned references; // those, and one for each mapping
};

struct mapping {
    struct span span;
    struct physical *memory;
    struct mapping *next; // while it is being unmapped
};

// Records are looked up before a call, since the driver may reuse a handle or an address at once.
static struct handle_map physicals;
static struct range_index mappings;

static int64_t drop_reference(struct physical *memory)
{
    if (!memory || --memory->references)
        return 0;
    int64_t growth = -(int64_t)memory->size;
    if (handle_map_get(&physicals, memory->handle) == memory)
        handle_map_take(&physicals, memory->handle);
    free(memory);
    return growth;
}

static CUresult release(CUmemGenericAllocationHandle handle)
{
    struct change change;
    change_begin(&change, 0);
    pthread_mutex_lock(&quota_lock);
    struct physical *memory = handle ? handle_map_get(&physicals, handle) : NULL;
    if (memory && memory->unreleased)
        memory->unreleased--;
    else
        memory = NULL;
    pthread_mutex_unlock(&quota_lock);
    CUresult result = below->cuMemRelease(handle);
    pthread_mutex_lock(&quota_lock);
    if (result && memory)
        memory->unreleased++;
    int64_t growth = result ? 0 : drop_reference(memory);
    pthread_mutex_unlock(&quota_lock);
    change_end(&change, growth);
    return result;
}

static CUresult create(CUmemGenericAllocationHandle *handle, size_t size,
                       const CUmemAllocationProp *wanted, unsigned long long flags)
{
    if (!handle || !wanted)
        return below->cuMemCreate(handle, size, wanted, flags);
    if (wanted->location.type > CU_MEM_LOCATION_TYPE_DEVICE) // it would escape the pinned quota
        return CUDA_ERROR_NOT_SUPPORTED;
    struct change change;
    struct physical *memory = malloc(sizeof *memory);
    CUresult result = memory ? change_begin(&change, size) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result) {
        free(memory);
        return result;
    }
    result = below->cuMemCreate(handle, size, wanted, flags);
    *memory = (struct physical){result ? 0 : *handle, size, 1, 1};
    pthread_mutex_lock(&quota_lock);
    bool kept = memory->handle && handle_map_put(&physicals, memory->handle, memory);
    pthread_mutex_unlock(&quota_lock);
    if (!kept)
        free(memory);
    if ((change_end(&change, kept ? (int64_t)size : 0) && kept) || result || !*handle)
        return result;
    release(*handle);
    return quota_refuse(size);
}

// If the index cannot hold it, its memory stays charged.
static void list(struct mapping *mapping)
{
    if (!range_index_add(&mappings, &mapping->span))
        free(mapping);
}

static CUresult map(CUdeviceptr start, size_t size, size_t offset,
                    CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    struct mapping *mapping = malloc(sizeof *mapping);
    if (!mapping)
        return CUDA_ERROR_OUT_OF_MEMORY;
    pthread_mutex_lock(&quota_lock);
    struct physical *memory = handle ? handle_map_get(&physicals, handle) : NULL;
    if (memory)
        memory->references++;
    pthread_mutex_unlock(&quota_lock);
    CUresult result = below->cuMemMap(start, size, offset, handle, flags);
    *mapping = (struct mapping){{start, size}, memory, NULL};
    pthread_mutex_lock(&quota_lock);
    int64_t growth = result ? drop_reference(memory) : 0;
    if (memory && !result)
        list(mapping);
    else
        free(mapping);
    pthread_mutex_unlock(&quota_lock);
    quota_adjust(growth);
    return result;
}

static CUresult unmap(CUdeviceptr start, size_t size)
{
    struct change change;
    struct mapping *taken = NULL;
    int64_t growth = 0;
    change_begin(&change, 0);
    pthread_mutex_lock(&quota_lock);
    for (struct span *at; (at = range_index_first(&mappings, start, start + size));) {
        range_index_remove(&mappings, at);
        ((struct mapping *)at)->next = taken;
        taken = (struct mapping *)at;
    }
    pthread_mutex_unlock(&quota_lock);
    CUresult result = below->cuMemUnmap(start, size);
    pthread_mutex_lock(&quota_lock);
    for (struct mapping *mapping; (mapping = taken);) {
        taken = mapping->next;
        if (result) {
            list(mapping);
        } else {
            growth += drop_reference(mapping->memory);
            free(mapping);
        }
    }
    pthread_mutex_unlock(&quota_lock);
    change_end(&change, growth);
    return result;
}

static CUresult retain(CUmemGenericAllocationHandle *handle, void *address)
{
    CUresult result = below->cuMemRetainAllocationHandle(handle, address);
    pthread_mutex_lock(&quota_lock);
    struct mapping *mapping = (struct mapping *)range_index_find(&mappings, (uintptr_t)address);
    if (!result && mapping) {
        mapping->memory->unreleased++;
        mapping->memory->references++;
    }
    pthread_mutex_unlock(&quota_lock);
    return result;
}

void quota_wrap_virtual_memory(struct driver *table)
{
    table->cuMemCreate = create;
    table->cuMemRelease = release;
    table->cuMemMap = map;
    table->cuMemUnmap = unmap;
    table->cuMemRetainAllocationHandle = retain;
}
