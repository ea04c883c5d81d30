#include "client/hostmem/pinned.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/handle_map.h"
#include "base/log.h"
#include "client/hostmem/pinned_limits.h"
#include "client/hostmem/ranges.h"
#include "client/hostmem/remote.h"
#include "os/copy_pool.h"
#include "os/maps.h"
#include "os/shared_file.h"
#include "protocol/layout.h"

#define SMALLEST_BLOCK 512
#define LARGEST_BLOCK (256 * KIB)
#define SMALLEST_SLAB (256 * KIB)
#define BLOCKS_IN_LARGEST_SLAB 4
#define PLACEMENT_TRIES 8
#define COSTLY_TO_FILL (128 * MIB)
#define CLASH_STEP (64 * MIB)

// Either one large allocation, or a slab of equal blocks that lasts as long as its context.
struct chunk {
    struct span span;
    struct context *context; // null while a file's is pinned by none
    uint64_t alias;          // where it is registered, if it is copy-only at first
    bool is_internal;
    bool outlasts_context;
    bool is_in_reservation;
    struct chunk *next; // in the list of slabs that have a free block, or of chunks to release
    size_t block_size;  // zero for a large allocation
    size_t free_count;
    uint16_t free_blocks[];
};

static struct handle_map chunks;
static struct chunk *roomy_slabs;
static _Atomic size_t orphan_count; // of files' chunks

// Where the worker has something of its own, or a graph has borrowed memory that is gone, this
// process holds the addresses and tries lower.
static CUresult map_on_both_sides(struct file_part part, struct span *span,
                                  enum placement placement)
{
    CUresult result = CUDA_ERROR_ALREADY_MAPPED;
    pthread_mutex_lock(&layout_lock);
    for (int try = 0; try < PLACEMENT_TRIES && result == CUDA_ERROR_ALREADY_MAPPED; try++) {
        if (!(span->start =
                  (uintptr_t)shared_file_map_aligned(part.file, part.offset, span->size))) {
            explain_shared_memory_failure(span->size);
            break;
        }
        bool is_lent = range_first(&host_ranges, *span);
        if (!is_lent)
            result = ranges_hold(*span, USE_OWNER,
                                 (struct source){part.file, part.offset, placement, false});
        try -= is_lent;
        if (result == CUDA_ERROR_ALREADY_MAPPED) {
            return_to_hold(*span);
            hold_addresses((struct span){span->start - CLASH_STEP, CLASH_STEP});
        } else if (result) {
            munmap((void *)span->start, span->size);
        }
    }
    pthread_mutex_unlock(&layout_lock);
    return result == CUDA_ERROR_ALREADY_MAPPED ? CUDA_ERROR_OUT_OF_MEMORY : result;
}

static CUresult map_in_reservation(struct file_part part, struct span span,
                                   enum placement placement)
{
    if (mmap((void *)span.start, span.size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
             part.file, (off_t)part.offset) == MAP_FAILED) {
        explain_shared_memory_failure(span.size);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    CUresult result =
        ranges_hold(span, USE_OWNER, (struct source){part.file, part.offset, placement, false});
    if (result)
        return_to_hold(span);
    return result;
}

static void release(struct chunk *chunk)
{
    ranges_release(chunk->span, USE_OWNER);
    if (chunk->is_in_reservation)
        return_to_hold(chunk->span);
    else
        munmap((void *)chunk->span.start, chunk->span.size);
    free(chunk);
}

static bool quota_forbids(size_t size, bool is_optional)
{
    return rpc_cvMayPin(size, is_optional) == CUDA_ERROR_OUT_OF_MEMORY;
}

static uint64_t registered_start(const struct chunk *chunk)
{
    return chunk->alias ? chunk->alias : chunk->span.start;
}

static CUresult register_pages(const struct chunk *chunk)
{
    CUresult result =
        rpc_cuMemHostRegister_v2((void *)registered_start(chunk), chunk->span.size,
                                 CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    if (result == CUDA_ERROR_OUT_OF_MEMORY || result == CUDA_ERROR_OPERATING_SYSTEM) {
        if (!quota_forbids(chunk->span.size, false))
            explain_pinning_failure(chunk->span.size);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    if (!result && chunk->alias)
        remote_tell((struct memory_command){COMMAND_COPY_ONLY, 0, chunk->alias, chunk->span});
    else if (!result && !chunk->is_internal)
        remote_expose(chunk->span, true);
    return result;
}

// Frees the chunk if it fails. Without a file it makes one.
static CUresult pin_pages(struct chunk *chunk, const struct file_part *of_file)
{
    size_t size = chunk->span.size;
    // A kernel that is given one mapping's address may run on into the next.
    bool is_fenced = connection.remote && !chunk->is_internal && !chunk->is_in_reservation &&
                     !remote_is_strict();
    bool fits =
        (size < COSTLY_TO_FILL || !quota_forbids(size, false)) && pinned_memory_has_room(size);
    struct file_part part = {.file = -1};
    if (fits && of_file)
        part = *of_file;
    else if (fits && (part.file = shared_file_create("culvert-pinned", size)) < 0)
        explain_shared_memory_failure(size);
    enum placement placement = is_fenced ? PLACE_FENCED : PLACE_AT_HOME;
    CUresult result = part.file < 0              ? CUDA_ERROR_OUT_OF_MEMORY
                      : chunk->is_in_reservation ? map_in_reservation(part, chunk->span, placement)
                                                 : map_on_both_sides(part, &chunk->span, placement);
    if (!of_file)
        close(part.file);
    if (result) {
        free(chunk);
        return result;
    }
    if (!part.holds_data)
        pool_populate((void *)chunk->span.start, size); // so the pages count against this process
    chunk->alias = ranges_worker_address(chunk->span, true);
    if (of_file && !chunk->context)
        orphan_count++;
    else if ((result = register_pages(chunk)))
        release(chunk);
    return result;
}

static CUresult make_chunk(size_t size, size_t block_size, const struct file_part *of_file,
                           struct allocation *allocation)
{
    size_t blocks = block_size ? size / block_size : 0;
    struct chunk *chunk = malloc(sizeof *chunk + blocks * sizeof *chunk->free_blocks);
    if (!chunk)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *chunk = (struct chunk){.span = {allocation->span.start, size},
                            .is_in_reservation = allocation->reservation,
                            .context = this_thread.context,
                            .is_internal = allocation->internal,
                            .outlasts_context = of_file,
                            .block_size = block_size,
                            .free_count = blocks};
    for (size_t i = 0; i < blocks; i++)
        chunk->free_blocks[i] = (uint16_t)(blocks - 1 - i);
    CUresult result = pin_pages(chunk, of_file);
    if (result)
        return result;
    state_lock();
    handle_map_put(&chunks, chunk->span.start, chunk);
    if (blocks) {
        chunk->next = roomy_slabs;
        roomy_slabs = chunk;
    }
    state_unlock();
    allocation->chunk = chunk;
    return CUDA_SUCCESS;
}

static bool take_block(size_t block_size, struct allocation *allocation)
{
    state_lock();
    struct chunk **link = &roomy_slabs;
    while (*link && ((*link)->block_size != block_size || (*link)->context != this_thread.context))
        link = &(*link)->next;
    struct chunk *slab = allocation->chunk = *link;
    if (slab) {
        allocation->span.start =
            slab->span.start + slab->free_blocks[--slab->free_count] * block_size;
        if (!slab->free_count)
            *link = slab->next;
    }
    state_unlock();
    return slab;
}

static CUresult place(struct allocation *allocation, const struct file_part *of_file)
{
    size_t size = allocation->span.size;
    CUresult result = CUDA_SUCCESS;
    if (size > LARGEST_BLOCK || of_file) {
        result = make_chunk(round_up(size, PAGE_BYTES), 0, of_file, allocation);
        allocation->span.start = result ? 0 : allocation->chunk->span.start;
        return result;
    }
    size_t block_size = SMALLEST_BLOCK;
    while (block_size < size)
        block_size *= 2;
    while (!result && !take_block(block_size, allocation))
        result = make_chunk(max_u64(SMALLEST_SLAB, BLOCKS_IN_LARGEST_SLAB * block_size), block_size,
                            NULL, allocation);
    if (!result) // as the driver's is in practice
        memset((void *)allocation->span.start, 0, size);
    return result;
}

void pinned_free(const struct allocation *allocation)
{
    struct chunk *chunk = allocation->chunk;
    bool is_slab = chunk->block_size;
    state_lock();
    if (!is_slab) {
        handle_map_take(&chunks, chunk->span.start);
        orphan_count -= !chunk->context;
    } else {
        if (!chunk->free_count) {
            chunk->next = roomy_slabs;
            roomy_slabs = chunk;
        }
        chunk->free_blocks[chunk->free_count++] =
            (uint16_t)((allocation->span.start - chunk->span.start) / chunk->block_size);
    }
    state_unlock();
    if (!is_slab) {
        if (chunk->alias)
            remote_tell((struct memory_command){COMMAND_COPY_ONLY, .span = chunk->span});
        if (chunk->context)
            worker_unregister(chunk->context, registered_start(chunk));
        release(chunk);
    }
}

static CUresult allocate(void **start, struct allocation allocation,
                         const struct file_part *of_file)
{
    if (allocation.span.size >= USER_ADDRESS_LIMIT)
        return CUDA_ERROR_OUT_OF_MEMORY;
    allocation.context = of_file ? NULL : this_thread.context;
    CUresult result = place(&allocation, of_file);
    if (result)
        return result;
    const struct chunk *chunk = allocation.chunk;
    allocation.device_start = allocation.span.start;
    allocation.copy_start = registered_start(chunk) + (allocation.span.start - chunk->span.start);
    allocation.copy_only = chunk->alias;
    allocation.synchronous = allocation.kind == KIND_MANAGED; // as the driver reports it
    if (!allocation_add(allocation)) {
        pinned_free(&allocation);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *start = (void *)allocation.span.start;
    return CUDA_SUCCESS;
}

CUresult pinned_allocate(void **start, size_t size, enum memory_kind kind, unsigned flags)
{
    return allocate(start, (struct allocation){.span.size = size, .kind = kind, .flags = flags},
                    NULL);
}

CUresult pinned_allocate_from_file(void **start, struct allocation wanted, struct file_part part)
{
    wanted.kind = KIND_PINNED;
    wanted.flags = CU_MEMHOSTALLOC_PORTABLE;
    uint8_t capture_mode = capture_mode_relax();
    CUresult result = allocate(start, wanted, &part);
    this_thread.capture_mode = capture_mode;
    return result;
}

struct context *borrow_context_for_pinning(void)
{
    struct context *current = this_thread.context;
    state_lock();
    this_thread.context = current && current->usable ? current : context_next(NULL);
    state_unlock();
    return current;
}

bool pinned_is_orphan(const struct allocation *allocation)
{
    return allocation->chunk && !allocation->chunk->context;
}

// The program did not ask for it, so it must not spoil a capture.
CUresult pinned_allocate_internal(void **start, size_t size)
{
    if (quota_forbids(size, true))
        return CUDA_ERROR_OUT_OF_MEMORY;
    uint8_t capture_mode = capture_mode_relax();
    CUresult result = allocate(
        start, (struct allocation){.span.size = size, .kind = KIND_PINNED, .internal = true}, NULL);
    this_thread.capture_mode = capture_mode;
    return result;
}

struct ending {
    const struct context *context;
    struct chunk *chunks;
};

static bool collect_if_in(void *value, void *argument)
{
    struct chunk *chunk = value;
    struct ending *ending = argument;
    if (chunk->context == ending->context && chunk->outlasts_context) {
        chunk->context = NULL;
        orphan_count++;
    }
    if (chunk->context != ending->context)
        return false;
    chunk->next = ending->chunks;
    ending->chunks = chunk;
    return true;
}

void pinned_release_all(struct context *context)
{
    for (struct allocation taken = {0}; allocation_take_next(context, false, &taken);)
        ;
    struct ending ending = {context, NULL};
    state_lock();
    for (struct chunk **link = &roomy_slabs; *link;) {
        if ((*link)->context == context)
            *link = (*link)->next;
        else
            link = &(*link)->next;
    }
    handle_map_sweep(&chunks, collect_if_in, &ending);
    state_unlock();
    while (ending.chunks) {
        struct chunk *chunk = ending.chunks;
        ending.chunks = chunk->next;
        release(chunk);
    }
}

static bool adopt_if_orphan(void *value, void *argument)
{
    struct chunk *chunk = value;
    struct ending *adoption = argument;
    if (!chunk->context) {
        chunk->context = (struct context *)adoption->context;
        chunk->next = adoption->chunks;
        adoption->chunks = chunk;
        orphan_count--;
    }
    return false;
}

void pinned_adopt_orphans(void)
{
    if (!orphan_count)
        return;
    struct context *current = this_thread.context;
    uint8_t capture_mode = capture_mode_relax();
    state_lock();
    struct ending adoption = {this_thread.context = context_next(NULL), NULL};
    if (adoption.context)
        handle_map_sweep(&chunks, adopt_if_orphan, &adoption);
    state_unlock();
    for (const struct chunk *chunk = adoption.chunks; chunk; chunk = chunk->next)
        if (register_pages(chunk))
            log_once(
                LOG_ERROR,
                "host memory of a pool or a mapping could not be pinned again after its context "
                "ended, so kernels cannot use it; free it and allocate anew");
    this_thread.context = current;
    this_thread.capture_mode = capture_mode;
}
