#include "client/hostmem/host_mappings.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/handle_map.h"
#include "base/range_index.h"
#include "client/hostmem/host_files.h"
#include "client/hostmem/pinned.h"
#include "client/hostmem/pinned_limits.h"
#include "client/rpc/call.h"
#include "client/rpc/waits.h"
#include "client/state/address_space.h"
#include "os/shared_file.h"
#include "protocol/layout.h"

#define MEMORY_MAGIC 0x6d747265766c7563ULL // "culvertm"
#define GRANULE_BYTES HUGE_PAGE_BYTES      // as the driver's
#define FIRST_OFFSET GRANULE_BYTES         // the header comes before it

struct header {
    uint64_t magic;
    uint64_t size;
    int32_t numa_node;
    uint32_t is_exportable;
};

struct host_memory {
    struct header header;
    CUmemGenericAllocationHandle handle; // never reused
    int file;
    unsigned references; // to its handle
    unsigned mapping_count;
};

struct host_mapping {
    struct span span;
    struct host_memory *memory;
    struct host_access access;
};

static struct handle_map memories;
static struct range_index mappings;
static atomic_bool any_was_mapped;

static bool is_whole_granules(struct span span)
{
    return span.size && (span.start | span.size) % GRANULE_BYTES == 0 &&
           span.size < USER_ADDRESS_LIMIT;
}

// It takes over the file.
static CUresult add(CUmemGenericAllocationHandle *handle, int file, struct header header)
{
    static uint64_t serial;
    struct host_memory *memory = file < 0 ? NULL : malloc(sizeof *memory);
    pthread_mutex_lock(&host_files_lock);
    if (memory)
        *memory = (struct host_memory){header, FIRST_PLACEHOLDER + ++serial, file, 1, 0};
    bool is_added = memory && handle_map_put(&memories, memory->handle, memory);
    if (is_added)
        *handle = memory->handle;
    pthread_mutex_unlock(&host_files_lock);
    if (is_added)
        return CUDA_SUCCESS;
    close(file);
    free(memory);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

// The pages are taken now, since this is the call that may run out of them.
CUresult host_memory_create(CUmemGenericAllocationHandle *handle, size_t size, int numa_node,
                            bool is_exportable)
{
    if (!is_whole_granules((struct span){0, size}))
        return CUDA_ERROR_INVALID_VALUE;
    if (rpc_cvMayPin(size, false) == CUDA_ERROR_OUT_OF_MEMORY || !pinned_memory_has_room(size))
        return CUDA_ERROR_OUT_OF_MEMORY;
    struct header header = {MEMORY_MAGIC, size, numa_node, is_exportable};
    int file = host_file_create(FIRST_OFFSET + size, numa_node, &header, sizeof header);
    if (file < 0 || fallocate(file, 0, FIRST_OFFSET, (off_t)size) == 0)
        return add(handle, file, header);
    explain_shared_memory_failure(size);
    close(file);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult host_memory_import(CUmemGenericAllocationHandle *handle, int descriptor)
{
    struct header header;
    struct stat facts;
    if (!host_file_read_header(descriptor, MEMORY_MAGIC, &header, sizeof header))
        return CUDA_ERROR_NOT_FOUND;
    if (fstat(descriptor, &facts) != 0 || (uint64_t)facts.st_size - FIRST_OFFSET != header.size ||
        !is_whole_granules((struct span){0, header.size}))
        return CUDA_ERROR_INVALID_VALUE;
    shares_with_other_processes = true;
    return refuse_remote_sharing() ?: add(handle, fcntl(descriptor, F_DUPFD_CLOEXEC, 0), header);
}

// Takes the lock, whatever it returns.
static struct host_memory *lock_memory(CUmemGenericAllocationHandle handle)
{
    pthread_mutex_lock(&host_files_lock);
    struct host_memory *memory = handle_map_get(&memories, handle);
    return memory && memory->references ? memory : NULL;
}

static CUresult unlock_with(CUresult result)
{
    pthread_mutex_unlock(&host_files_lock);
    return result;
}

static void end_if_unused(struct host_memory *memory)
{
    if (memory->references || memory->mapping_count)
        return;
    handle_map_take(&memories, memory->handle);
    close(memory->file);
    free(memory);
}

CUresult host_memory_release(CUmemGenericAllocationHandle handle)
{
    struct host_memory *memory = lock_memory(handle);
    if (!memory)
        return unlock_with(CUDA_ERROR_INVALID_VALUE);
    memory->references--;
    end_if_unused(memory);
    return unlock_with(CUDA_SUCCESS);
}

// The driver names a node even if it was not given one.
CUresult host_memory_describe(CUmemAllocationProp *properties, CUmemGenericAllocationHandle handle)
{
    const struct host_memory *memory = lock_memory(handle);
    if (!memory || !properties)
        return unlock_with(CUDA_ERROR_INVALID_VALUE);
    int node = memory->header.numa_node;
    *properties =
        (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                              .requestedHandleTypes = memory->header.is_exportable
                                                          ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
                                                          : CU_MEM_HANDLE_TYPE_NONE,
                              .location = {.type = CU_MEM_LOCATION_TYPE_HOST_NUMA,
                                           .id = node == ANY_NUMA_NODE ? 0 : node}};
    return unlock_with(CUDA_SUCCESS);
}

CUresult host_memory_export(int *descriptor, CUmemGenericAllocationHandle handle)
{
    const struct host_memory *memory = lock_memory(handle);
    return unlock_with(memory && memory->header.is_exportable
                           ? host_file_export(descriptor, memory->file)
                           : CUDA_ERROR_INVALID_VALUE);
}

static CUresult check_mapping(struct span span, uint64_t offset, const struct host_memory *memory)
{
    state_lock();
    bool is_taken = allocation_first(span.start, span_end(span));
    state_unlock();
    if (!memory || is_taken || !is_whole_granules(span) || offset % GRANULE_BYTES ||
        !span_covers((struct span){0, memory->header.size}, (struct span){offset, span.size}))
        return CUDA_ERROR_INVALID_VALUE;
    if (memory->mapping_count && connection.remote)
        return REFUSE("a second mapping of host memory over a network", "unmap the first");
    return address_space_holds(span)
               ? CUDA_SUCCESS
               : REFUSE("mapping host memory", "its address is not free in this process");
}

static CUresult pin(struct span span, uint64_t reservation, struct file_part part)
{
    struct context *current = borrow_context_for_pinning();
    CUresult result = pinned_allocate_from_file(
        &(void *){0}, (struct allocation){.span = span, .reservation = reservation}, part);
    this_thread.context = current;
    return result;
}

CUresult host_mapping_add(struct span span, uint64_t reservation, uint64_t offset,
                          CUmemGenericAllocationHandle handle)
{
    struct host_memory *memory = lock_memory(handle);
    CUresult result = check_mapping(span, offset, memory);
    if (result)
        return unlock_with(result);
    struct host_mapping *mapping = malloc(sizeof *mapping);
    if (mapping)
        *mapping = (struct host_mapping){.span = span, .memory = memory};
    if (!mapping || !range_index_add(&mappings, &mapping->span)) {
        free(mapping);
        return unlock_with(CUDA_ERROR_OUT_OF_MEMORY);
    }
    any_was_mapped = true;
    if ((result = pin(span, reservation,
                      (struct file_part){memory->file, FIRST_OFFSET + offset, true}))) {
        range_index_remove(&mappings, &mapping->span);
        free(mapping);
    }
    memory->mapping_count += !result;
    return unlock_with(result);
}

// These two need the lock.
static struct host_mapping *first_in(struct span span)
{
    return span.size
               ? (struct host_mapping *)range_index_first(&mappings, span.start, span_end(span))
               : NULL;
}

static bool consists_of_mappings(struct span span)
{
    for (const struct host_mapping *at;
         (at = first_in(span)) && at->span.start == span.start && at->span.size <= span.size;)
        span = span_after(span, at->span);
    return !span.size;
}

bool has_host_mapping(struct span span)
{
    if (!any_was_mapped || connection_check())
        return false;
    pthread_mutex_lock(&host_files_lock);
    bool has_one = first_in(span);
    pthread_mutex_unlock(&host_files_lock);
    return has_one;
}

// Unpinning waits for the GPU anyway. Waiting first leaves the lock to other threads meanwhile.
CUresult host_mappings_remove(struct span span)
{
    if (this_thread.in_callback)
        return CUDA_ERROR_NOT_PERMITTED;
    uint8_t capture_mode = capture_mode_relax();
    contexts_drain();
    pthread_mutex_lock(&host_files_lock);
    CUresult result = consists_of_mappings(span) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    for (struct host_mapping *at; !result && (at = first_in(span)); free(at)) {
        struct allocation record;
        if (allocation_describe(at->span.start, &record) && allocation_take(&record))
            pinned_free(&record);
        range_index_remove(&mappings, &at->span);
        at->memory->mapping_count--;
        end_if_unused(at->memory);
    }
    this_thread.capture_mode = capture_mode;
    return unlock_with(result);
}

CUresult host_mappings_set_access(struct span span, const CUmemAccessDesc *grants, size_t count)
{
    pthread_mutex_lock(&host_files_lock);
    CUresult result = count && consists_of_mappings(span) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    for (struct host_mapping *at; !result && (at = first_in(span));
         span = span_after(span, at->span))
        result = host_access_set(&at->access, grants, count);
    return unlock_with(result);
}

CUresult host_mapping_get_access(unsigned long long *flags, const CUmemLocation *location,
                                 uint64_t address)
{
    CUmemAccess_flags found;
    pthread_mutex_lock(&host_files_lock);
    const struct host_mapping *mapping = first_in((struct span){address, 1});
    CUresult result = mapping && flags ? host_access_get(&mapping->access, &found, location)
                                       : CUDA_ERROR_INVALID_VALUE;
    if (!result)
        *flags = found;
    return unlock_with(result);
}

CUresult host_mapping_retain(CUmemGenericAllocationHandle *handle, uint64_t address)
{
    pthread_mutex_lock(&host_files_lock);
    const struct host_mapping *mapping = first_in((struct span){address, 1});
    if (!mapping || !handle)
        return unlock_with(CUDA_ERROR_INVALID_VALUE);
    mapping->memory->references++;
    *handle = mapping->memory->handle;
    return unlock_with(CUDA_SUCCESS);
}
