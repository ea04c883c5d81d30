// Memory from cuMemCreate lives until it is both released and unmapped. Its maker pays for it.
#include <stdlib.h>

#include "base/range_index.h"
#include "worker/quota_parts.h"

struct physical {
    CUmemGenericAllocationHandle handle;
    uint64_t size;
    unsigned references; // its handle's, and one for each mapping
};

struct mapping {
    struct span span;
    struct physical *memory;
};

// Held across the driver's calls too, which may give out a handle or an address again at once.
// None of them waits for a stream.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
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
    pthread_mutex_lock(&lock);
    CUresult result = below->cuMemRelease(handle);
    int64_t growth = result || !handle ? 0 : drop_reference(handle_map_get(&physicals, handle));
    pthread_mutex_unlock(&lock);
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
    *memory = (struct physical){result ? 0 : *handle, size, 1};
    pthread_mutex_lock(&lock);
    bool kept = memory->handle && handle_map_put(&physicals, memory->handle, memory);
    pthread_mutex_unlock(&lock);
    if (!kept)
        free(memory);
    if ((change_end(&change, kept ? (int64_t)size : 0) && kept) || result || !*handle)
        return result;
    release(*handle);
    return quota_refuse(size);
}

static CUresult map(CUdeviceptr start, size_t size, size_t offset,
                    CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    struct mapping *mapping = malloc(sizeof *mapping);
    if (!mapping)
        return CUDA_ERROR_OUT_OF_MEMORY;
    pthread_mutex_lock(&lock);
    CUresult result = below->cuMemMap(start, size, offset, handle, flags);
    *mapping = (struct mapping){{start, size},
                                result || !handle ? NULL : handle_map_get(&physicals, handle)};
    if (mapping->memory)
        mapping->memory->references++;
    if (!mapping->memory || !range_index_add(&mappings, &mapping->span))
        free(mapping);
    pthread_mutex_unlock(&lock);
    return result;
}

static CUresult unmap(CUdeviceptr start, size_t size)
{
    struct change change;
    int64_t growth = 0;
    change_begin(&change, 0);
    pthread_mutex_lock(&lock);
    CUresult result = below->cuMemUnmap(start, size);
    for (struct span *at; !result && (at = range_index_first(&mappings, start, start + size));) {
        range_index_remove(&mappings, at);
        growth += drop_reference(((struct mapping *)at)->memory);
        free(at);
    }
    pthread_mutex_unlock(&lock);
    change_end(&change, growth);
    return result;
}

static CUresult retain(CUmemGenericAllocationHandle *handle, void *address)
{
    pthread_mutex_lock(&lock);
    CUresult result = below->cuMemRetainAllocationHandle(handle, address);
    struct mapping *mapping = (struct mapping *)range_index_find(&mappings, (uintptr_t)address);
    if (!result && mapping)
        mapping->memory->references++;
    pthread_mutex_unlock(&lock);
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
