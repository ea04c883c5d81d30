// Managed memory is pinned host memory, so it never migrates. Advice and prefetches are hints: they
// are checked and recorded, and read back as the driver would report them.
#include <stdlib.h>

#include "base/log.h"
#include "client/api/contexts.h"
#include "client/hostmem/pinned.h"
#include "client/rpc/call.h"
#include "client/rpc/events.h"
#include "client/rpc/waits.h"
#include "client/state/address_space.h"
#include "client/state/streams.h"
#include "protocol/shapes.h"

#define ADVICE_PREFETCHED 0 // no CUmem_advise has this value
#define ACCESSOR_LIMIT 64
#define CPU_BIT (ACCESSOR_LIMIT - 1)
#define LARGE_PREFETCH_BYTES (64 * MIB)

struct page_advice {
    CUmemLocation preferred;
    CUmemLocation prefetched;
    uint64_t accessed_by; // a bit for each device, and last the CPU, as the driver lists them
    bool read_mostly;
};

CUresult client_cuMemAllocManaged(CUdeviceptr *start, size_t size, unsigned flags)
{
    CUresult result = context_check_current();
    if (!result &&
        (!start || !size || (flags != CU_MEM_ATTACH_GLOBAL && flags != CU_MEM_ATTACH_HOST)))
        result = CUDA_ERROR_INVALID_VALUE;
    void *memory;
    if (!result)
        result = pinned_allocate(&memory, size, KIND_MANAGED, flags);
    if (!result)
        *start = (uintptr_t)memory;
    return result;
}

// The driver's own managed memory, such as a __managed__ variable, or anything it would refuse.
static bool is_drivers(CUdeviceptr start)
{
    return !connection_started() || address_is_workers(start);
}

// The advice for the range's pages, or NULL if it is not all managed. Needs the state lock.
static struct page_advice *advice_for(CUdeviceptr start, size_t size, size_t *count)
{
    struct allocation *found = allocation_find(start);
    if (!found || found->kind != KIND_MANAGED || !size ||
        size > found->span.size - (start - found->span.start))
        return NULL;
    struct span all = pages_of(found->span.start, found->span.size);
    struct span part = pages_of(start, size);
    if (!found->advice)
        found->advice = calloc(all.size / PAGE_BYTES, sizeof *found->advice);
    *count = part.size / PAGE_BYTES;
    return found->advice ? found->advice + (part.start - all.start) / PAGE_BYTES : NULL;
}

static CUresult check_location(CUmemLocation *location)
{
    switch (location->type) {
    case CU_MEM_LOCATION_TYPE_DEVICE:
        return location->id >= 0 && location->id < connection.device_count && location->id < CPU_BIT
                   ? CUDA_SUCCESS
                   : CUDA_ERROR_INVALID_DEVICE;
    case CU_MEM_LOCATION_TYPE_HOST_NUMA:
        return location->id >= 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    case CU_MEM_LOCATION_TYPE_HOST:
    case CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT:
        *location = (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_HOST, .id = 0};
        return CUDA_SUCCESS;
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

static int device_number(CUmemLocation location)
{
    if (location.type == CU_MEM_LOCATION_TYPE_INVALID)
        return CU_DEVICE_INVALID;
    return location.type == CU_MEM_LOCATION_TYPE_DEVICE ? location.id : CU_DEVICE_CPU;
}

static CUmemLocation location_of(CUdevice device)
{
    return (CUmemLocation){.type = device == CU_DEVICE_CPU ? CU_MEM_LOCATION_TYPE_HOST
                                                           : CU_MEM_LOCATION_TYPE_DEVICE,
                           .id = device};
}

static void advise_page(struct page_advice *page, int advice, CUmemLocation location)
{
    uint64_t accessor = (uint64_t)1 << (device_number(location) & CPU_BIT);
    if (advice == ADVICE_PREFETCHED)
        page->prefetched = location;
    else if (advice <= CU_MEM_ADVISE_UNSET_READ_MOSTLY)
        page->read_mostly = advice == CU_MEM_ADVISE_SET_READ_MOSTLY;
    else if (advice == CU_MEM_ADVISE_SET_PREFERRED_LOCATION)
        page->preferred = location;
    else if (advice == CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION)
        page->preferred = (CUmemLocation){0};
    else if (advice == CU_MEM_ADVISE_SET_ACCESSED_BY)
        page->accessed_by |= accessor;
    else
        page->accessed_by &= ~(accessor);
}

static CUresult record(CUdeviceptr start, size_t size, int advice, CUmemLocation location)
{
    bool has_location = advice != CU_MEM_ADVISE_SET_READ_MOSTLY &&
                        advice != CU_MEM_ADVISE_UNSET_READ_MOSTLY &&
                        advice != CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION;
    CUresult result = connection_check();
    if (!result && has_location)
        result = check_location(&location);
    if (result)
        return result;
    size_t count = 0;
    state_lock();
    struct page_advice *pages = advice_for(start, size, &count);
    for (size_t i = 0; pages && i < count; i++)
        advise_page(&pages[i], advice, location);
    state_unlock();
    return pages ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult client_cuMemAdvise_v2(CUdeviceptr start, size_t size, CUmem_advise advice,
                               CUmemLocation location)
{
    if (is_drivers(start))
        return rpc_cuMemAdvise_v2(start, size, advice, location);
    if (advice < CU_MEM_ADVISE_SET_READ_MOSTLY || advice > CU_MEM_ADVISE_UNSET_ACCESSED_BY)
        return CUDA_ERROR_INVALID_VALUE;
    return record(start, size, advice, location);
}

CUresult client_cuMemAdvise(CUdeviceptr start, size_t size, CUmem_advise advice, CUdevice device)
{
    return client_cuMemAdvise_v2(start, size, advice, location_of(device));
}

// Nothing moves, but the call still takes its place in the stream, which on a default stream orders
// other streams.
static CUresult take_place_in(CUstream stream)
{
    CUevent event;
    CUresult result = event_create(&event, CU_EVENT_DEFAULT);
    if (result)
        return result;
    state_lock();
    const struct stream *found = stream_find(stream);
    bool is_elsewhere = found && found->context != this_thread.context;
    state_unlock();
    if (!is_elsewhere && !stream_is_capturing(stream))
        result = rpc_cuEventRecord(event, stream);
    event_destroy(event);
    return result;
}

CUresult client_cuMemPrefetchAsync_v2(CUdeviceptr start, size_t size, CUmemLocation location,
                                      unsigned flags, CUstream stream)
{
    if (is_drivers(start))
        return rpc_cuMemPrefetchAsync_v2(start, size, location, flags, stream);
    CUresult result = flags ? CUDA_ERROR_INVALID_VALUE : context_check_current();
    if (result || (result = record(start, size, ADVICE_PREFETCHED, location)))
        return result;
    if (size >= LARGE_PREFETCH_BYTES && location.type == CU_MEM_LOCATION_TYPE_DEVICE)
        log_once(LOG_WARN, "managed memory stays on the host in spite of prefetches, so kernels "
                           "reach it at the speed of the bus; use cudaMalloc for large data");
    return take_place_in(stream);
}

CUresult client_cuMemPrefetchAsync(CUdeviceptr start, size_t size, CUdevice device, CUstream stream)
{
    return client_cuMemPrefetchAsync_v2(start, size, location_of(device), 0, stream);
}

CUresult client_cuMemPrefetchBatchAsync(CUdeviceptr *starts, size_t *sizes, size_t count,
                                        CUmemLocation *locations, size_t *first_uses,
                                        size_t location_count, unsigned long long flags,
                                        CUstream stream)
{
    if (!starts || !sizes || !locations || !first_uses || !location_count ||
        location_count > count || first_uses[0] || flags || stream_is_legacy(stream))
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0, at = 0; !result && i < count; i++) {
        at += at + 1 < location_count && first_uses[at + 1] <= i;
        result = client_cuMemPrefetchAsync_v2(starts[i], sizes[i], locations[at], 0, stream);
    }
    return result;
}

// Discarded contents are undefined, and keeping them is one way to be that.
CUresult client_cuMemDiscardBatchAsync(CUdeviceptr *starts, size_t *sizes, size_t count,
                                       unsigned long long flags, CUstream stream)
{
    if (!starts || !sizes || !count || flags || stream_is_legacy(stream))
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; !result && i < count; i++) {
        int unused;
        result = client_cuMemRangeGetAttribute(
            &unused, sizeof unused, CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY, starts[i], sizes[i]);
    }
    return result;
}

CUresult client_cuMemDiscardAndPrefetchBatchAsync(CUdeviceptr *starts, size_t *sizes, size_t count,
                                                  CUmemLocation *locations, size_t *first_uses,
                                                  size_t location_count, unsigned long long flags,
                                                  CUstream stream)
{
    return client_cuMemPrefetchBatchAsync(starts, sizes, count, locations, first_uses,
                                          location_count, flags, stream);
}

static CUmemLocation common_location(CUmemLocation one, CUmemLocation other)
{
    return one.type == other.type && one.id == other.id ? one : (CUmemLocation){0};
}

// What holds for every page of the range.
static struct page_advice common_advice(const struct page_advice *pages, size_t count)
{
    struct page_advice common = pages[0];
    for (size_t i = 1; i < count; i++) {
        common.read_mostly &= pages[i].read_mostly;
        common.accessed_by &= pages[i].accessed_by;
        common.preferred = common_location(common.preferred, pages[i].preferred);
        common.prefetched = common_location(common.prefetched, pages[i].prefetched);
    }
    return common;
}

static CUresult report(int *data, size_t words, CUmem_range_attribute attribute,
                       struct page_advice advice)
{
    if (attribute == CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY) {
        for (size_t i = 0; i < words; i++, advice.accessed_by &= advice.accessed_by - 1)
            data[i] = !advice.accessed_by            ? CU_DEVICE_INVALID
                      : advice.accessed_by << 1 == 0 ? CU_DEVICE_CPU
                                                     : __builtin_ctzll(advice.accessed_by);
        return CUDA_SUCCESS;
    }
    const int answers[] = {
        [CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY] = advice.read_mostly,
        [CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION] = device_number(advice.preferred),
        [CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION] = device_number(advice.prefetched),
        [CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_TYPE] = advice.preferred.type,
        [CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_ID] = advice.preferred.id,
        [CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_TYPE] = advice.prefetched.type,
        [CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_ID] = advice.prefetched.id,
    };
    if (words != 1 || !attribute || (size_t)attribute >= COUNT_OF(answers))
        return CUDA_ERROR_INVALID_VALUE;
    *data = answers[attribute];
    return CUDA_SUCCESS;
}

CUresult client_cuMemRangeGetAttribute(void *data, size_t data_size,
                                       CUmem_range_attribute attribute, CUdeviceptr start,
                                       size_t size)
{
    if (is_drivers(start))
        return rpc_cuMemRangeGetAttribute(data, data_size, attribute, start, size);
    if (!data || !data_size || data_size % sizeof(int))
        return CUDA_ERROR_INVALID_VALUE;
    size_t count;
    state_lock();
    const struct page_advice *pages = advice_for(start, size, &count);
    struct page_advice common = pages ? common_advice(pages, count) : (struct page_advice){0};
    state_unlock();
    return pages ? report(data, data_size / sizeof(int), attribute, common)
                 : CUDA_ERROR_INVALID_VALUE;
}

CUresult client_cuMemRangeGetAttributes(void **data, size_t *data_sizes,
                                        CUmem_range_attribute *attributes, size_t count,
                                        CUdeviceptr start, size_t size)
{
    CUresult result =
        data && data_sizes && attributes && count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    for (size_t i = 0; !result && i < count; i++)
        result = client_cuMemRangeGetAttribute(data[i], data_sizes[i], attributes[i], start, size);
    return result;
}

CUresult client_cuMemGetLocationInfo(CUdeviceptr start, size_t size, size_t summary,
                                     size_t sampling, CUmemLocation *locations)
{
    if (is_drivers(start))
        return rpc_cuMemGetLocationInfo(start, size, summary, sampling, locations);
    size_t count;
    state_lock();
    bool is_managed = advice_for(start, size, &count);
    state_unlock();
    if (!is_managed || !locations || !summary || summary > size || sampling > summary)
        return CUDA_ERROR_INVALID_VALUE;
    for (size_t i = 0; i < summary_count(size, summary); i++)
        locations[i] = (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_HOST};
    return CUDA_SUCCESS;
}

// Pinned memory is always accessible to both sides, which is more than any attachment promises.
CUresult client_cuStreamAttachMemAsync(CUstream stream, CUdeviceptr start, size_t size,
                                       unsigned flags)
{
    if (is_drivers(start))
        return rpc_cuStreamAttachMemAsync(stream, start, size, flags);
    struct allocation found;
    bool whole = allocation_describe(start, &found) && found.kind == KIND_MANAGED &&
                 found.span.start == start && (!size || size == found.span.size);
    bool known = flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST ||
                 (flags == CU_MEM_ATTACH_SINGLE && !stream_is_legacy(stream));
    return whole && known ? take_place_in(stream) : CUDA_ERROR_INVALID_VALUE;
}
