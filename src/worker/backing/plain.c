// Memory from cuMemAlloc, and the answers that make an allocation pass for the driver's own.
#include "worker/backing/allocations.h"
#include "worker/backing/backing.h"
#include "worker/backing/shortage.h"
#include "worker/backing/waits.h"
#include "worker/core/status.h"

#define FIRST_WIDE_API 3020            // older contexts have 32-bit addresses
#define BUFFER_IDS ((uint64_t)1 << 40) // above the driver's own

struct job {
    CUdevice device;
    CUcontext context;
    uint64_t size;
    CUdeviceptr start;
};

static CUresult make(void *argument)
{
    struct job *job = argument;
    struct allocation *allocation;
    CUresult result = allocation_create(&allocation, job->device, job->size);
    if (!result) {
        allocation->context = job->context;
        job->start = allocation->view.span.start;
    }
    return result;
}

// CUDA_ERROR_NOT_SUPPORTED leaves it to the driver, which knows what else may be wrong.
static CUresult allocate(CUdeviceptr *start, uint64_t size)
{
    struct job job = {.size = size};
    unsigned version;
    if (!start || size <= SMALL_ALLOCATION_BYTES || status->faulted ||
        !(job.context = (CUcontext)objects_current_context().value) ||
        native_driver->cuCtxGetDevice(&job.device) || !backs_memory_on(job.device) ||
        native_driver->cuCtxGetApiVersion(job.context, &version) || version < FIRST_WIDE_API)
        return CUDA_ERROR_NOT_SUPPORTED;
    CUresult result = judge_by_captures();
    if (result)
        return result;
    result = with_room(job.device, size, make, &job);
    if (!result)
        *start = job.start;
    return !result || result == CUDA_ERROR_OUT_OF_MEMORY ? result : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult backed_cuMemAlloc_v2(CUdeviceptr *start, size_t size)
{
    CUresult result = allocate(start, size);
    if (result == CUDA_ERROR_NOT_SUPPORTED)
        RETRY(result, native_driver->cuMemAlloc_v2(start, size), CURRENT_DEVICE);
    return result;
}

CUresult backed_cuMemAllocPitch_v2(CUdeviceptr *start, size_t *pitch, size_t width, size_t height,
                                   unsigned element_size)
{
    CUdevice device;
    int alignment = 0;
    if (pitch && width < TIB && (element_size == 4 || element_size == 8 || element_size == 16) &&
        !native_driver->cuCtxGetDevice(&device))
        native_driver->cuDeviceGetAttribute(&alignment, CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT,
                                            device);
    uint64_t row = alignment ? round_up(width, (uint64_t)alignment) : 0;
    CUresult result = allocate(start, mul_sat(row, height));
    if (!result && pitch)
        *pitch = row;
    if (result == CUDA_ERROR_NOT_SUPPORTED)
        RETRY(result, native_driver->cuMemAllocPitch_v2(start, pitch, width, height, element_size),
              CURRENT_DEVICE);
    return result;
}

CUresult backed_cuMemFree_v2(CUdeviceptr start)
{
    CUcontext current = NULL;
    native_driver->cuCtxGetCurrent(&current);
    blocks_lock();
    const struct view *view = view_at(start);
    struct allocation *found = allocation_at(start);
    bool is_ours = view && view->is_allocation;
    bool is_valid = found && found->view.span.start == start && !found->opens;
    CUcontext owner = is_valid ? found->context : NULL;
    CUdevice device = is_valid ? block_device(found->view.block) : 0;
    uint64_t serial = is_valid ? found->view.block->serial : 0;
    blocks_unlock();
    if (!is_ours)
        return native_driver->cuMemFree_v2(start);
    if (!is_valid || !current)
        return current ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_INVALID_CONTEXT;
    CUresult result = await_users(owner, device);
    if (result && result != CUDA_ERROR_OUT_OF_MEMORY)
        return result;
    struct quiet quiet = quiet_begin();
    blocks_lock();
    found = allocation_at(start);
    is_valid = found && found->view.block->serial == serial; // or another thread was first
    if (is_valid && (found->awaits_idle = result))
        allocation_retire(found);
    else if (is_valid)
        allocation_destroy(found);
    blocks_unlock();
    quiet_end(quiet);
    return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

struct description {
    struct span span; // empty for memory that is the driver's to describe
    struct span mapped;
    uint64_t serial;
    CUcontext context;
    CUmemoryPool pool;
    bool is_allocation, is_exportable, is_synchronous;
};

static struct description describe(CUdeviceptr address)
{
    struct description facts = {0};
    blocks_lock();
    const struct view *view = view_at(address);
    const struct allocation *allocation = allocation_at(address);
    if (view)
        facts = (struct description){
            .span = view->span, .mapped = view->span, .serial = view->block->serial};
    if (allocation) {
        facts.span.size = allocation->size;
        facts.context = allocation->context;
        facts.pool = allocation->pool ? allocation->pool->handle : NULL;
        facts.is_allocation = true;
        facts.is_exportable = !allocation->pool && !allocation->opens;
        facts.is_synchronous = allocation->is_synchronous;
    }
    blocks_unlock();
    return facts;
}

CUresult backed_cuMemGetAddressRange_v2(CUdeviceptr *start, size_t *size, CUdeviceptr address)
{
    CUresult result = native_driver->cuMemGetAddressRange_v2(start, size, address);
    struct span span = result ? (struct span){0} : describe(address).span;
    if (span.size && !span_holds(span, address))
        return CUDA_ERROR_NOT_FOUND;
    if (span.size && start)
        *start = span.start;
    if (span.size && size)
        *size = span.size;
    return result;
}

static void write_word(void *output, uint64_t word)
{
    memcpy(output, &word, sizeof word);
}

// The driver has written its answer for the piece. Of a flag, only the lowest byte can differ.
static void correct(void *output, CUpointer_attribute attribute, const struct description *facts)
{
    if (!facts->span.size)
        return;
    if (attribute == CU_POINTER_ATTRIBUTE_BUFFER_ID ||
        attribute == CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID)
        write_word(output, BUFFER_IDS + facts->serial);
    else if (attribute == CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR)
        write_word(output, facts->mapped.start);
    else if (attribute == CU_POINTER_ATTRIBUTE_MAPPING_SIZE)
        write_word(output, facts->mapped.size);
    else if (!facts->is_allocation)
        return;
    else if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT)
        write_word(output, (uintptr_t)facts->context);
    else if (attribute == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
        write_word(output, facts->span.start);
    else if (attribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE)
        write_word(output, facts->span.size);
    else if (attribute == CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE)
        write_word(output, (uintptr_t)facts->pool);
    else if (attribute == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE)
        *(uint8_t *)output = facts->is_exportable;
    else if (attribute == CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES)
        *(uint8_t *)output = CU_MEM_HANDLE_TYPE_NONE;
    else if (attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
        *(uint8_t *)output = facts->is_synchronous;
}

CUresult backed_cuPointerGetAttribute(void *output, CUpointer_attribute attribute,
                                      CUdeviceptr address)
{
    struct description facts = describe(address);
    if (facts.is_allocation && !span_holds(facts.span, address))
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = native_driver->cuPointerGetAttribute(output, attribute, address);
    if (result == CUDA_ERROR_NOT_SUPPORTED && output && facts.is_allocation &&
        attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
        result = (CUresult)(*(unsigned *)output = 0);
    if (!result)
        correct(output, attribute, &facts);
    return result;
}

CUresult backed_cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes,
                                       void **outputs, CUdeviceptr address)
{
    CUresult result = native_driver->cuPointerGetAttributes(count, attributes, outputs, address);
    struct description facts = describe(address);
    for (unsigned i = 0; !result && i < count; i++)
        correct(outputs[i], attributes[i], &facts);
    return result;
}

// The driver has this flag for mapped memory only as one of the whole context.
CUresult backed_cuPointerSetAttribute(const void *value, CUpointer_attribute attribute,
                                      CUdeviceptr address)
{
    const struct driver *cuda = native_driver;
    blocks_lock();
    struct allocation *allocation =
        value && attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS ? allocation_at(address) : NULL;
    bool is_set = allocation && (allocation->is_synchronous = *(const unsigned *)value);
    blocks_unlock();
    unsigned flags;
    if (is_set && !cuda->cuCtxGetFlags(&flags))
        cuda->cuCtxSetFlags((flags & ~(unsigned)CU_CTX_MAP_HOST) | CU_CTX_SYNC_MEMOPS);
    return allocation ? CUDA_SUCCESS : cuda->cuPointerSetAttribute(value, attribute, address);
}

// What the client could have: what is free or can be freed, less what it has yet to bring back.
CUresult backed_cuMemGetInfo_v2(size_t *available, size_t *total)
{
    CUdevice device;
    CUresult result = native_driver->cuMemGetInfo_v2(available, total);
    if (!result && available && can_claim() && !native_driver->cuCtxGetDevice(&device) &&
        backing_gpu(device)) {
        uint64_t reclaimable = reclaimable_on(device);
        const struct swap_gpu *figures = backing_gpu(device)->figures;
        *available = min_u64(sub_sat(*available + reclaimable, figures->swapped), figures->size);
    }
    return result;
}
