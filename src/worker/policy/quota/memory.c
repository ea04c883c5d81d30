// Memory that is charged to its object: allocations, arrays and pinned memory. Memory from
// cuMemCreate lives until it is both released and unmapped, and its maker pays for it.
#include <pthread.h>

#include "base/handle_map.h"
#include "worker/policy/quota/parts.h"

#define ARRAY_ALIGNMENT (64 * KIB)

// Plain allocations share granules, and a granule is held while any of them lives.
static pthread_mutex_t granule_lock = PTHREAD_MUTEX_INITIALIZER;
static struct handle_map granule_users;

// Returns whether the granule was taken or freed.
static bool count_user(uint64_t granule, intptr_t step)
{
    intptr_t users = (intptr_t)handle_map_get(&granule_users, granule + 1) + step;
    if (users > 0)
        handle_map_put(&granule_users, granule + 1, (void *)users);
    else
        handle_map_take(&granule_users, granule + 1);
    return users == (step > 0);
}

// What a plain allocation's coming (1) or going (-1) takes or frees.
static int64_t granule_bytes(struct span span, int step)
{
    uint64_t first = span.start / GRANULE_BYTES;
    uint64_t last = (span_end(span) - 1) / GRANULE_BYTES;
    pthread_mutex_lock(&granule_lock);
    uint64_t granules = count_user(first, step);
    if (last > first)
        granules += last - first - 1 + count_user(last, step);
    pthread_mutex_unlock(&granule_lock);
    return (int64_t)min_u64(granules * GRANULE_BYTES, ABSURD_BYTES);
}

static void note_end(const struct object *object)
{
    if (object->handle.kind == HANDLE_host_memory)
        host_refund(HOST_REGISTERED, object->charge);
    else if (object->handle.kind == HANDLE_memory && object->charge)
        quota_freed += granule_bytes(object->span, -1);
    else
        quota_freed += (int64_t)(object->charge + object->unpredicted);
    quota_promise(-(int64_t)object->promised);
    limit_changes += object->is_live_context;
}

static void trim(void)
{
    pools_trim();
    graphs_trim();
}

void quota_start(void)
{
    quota_trim = trim;
    objects_subscribe(note_end);
}

static bool charge(struct handle handle, uint64_t size)
{
    struct object *object = object_lock(handle);
    if (object)
        object->charge += size;
    objects_unlock();
    return object && size;
}

CUresult quota_admit(struct quota_call *call, CUresult result, struct handle made, uint64_t size)
{
    bool is_array = made.kind == HANDLE_CUarray || made.kind == HANDLE_CUmipmappedArray;
    uint64_t cost = is_array                        ? round_up(max_u64(size, 1), ARRAY_ALIGNMENT)
                    : made.kind == HANDLE_memory_32 ? round_up(size, PAGE_BYTES)
                                                    : size;
    int64_t growth = result || !charge(made, cost) ? 0
                     : made.kind == HANDLE_memory
                         ? granule_bytes((struct span){made.value, size}, 1)
                         : (int64_t)cost;
    return change_end(call, growth) || result ? result : quota_take_back(made, size);
}

CUresult quota_begin_physical(struct quota_call *call, size_t size,
                              const CUmemAllocationProp *wanted)
{
    bool is_on_host = wanted && wanted->location.type > CU_MEM_LOCATION_TYPE_DEVICE &&
                      wanted->location.type != CU_MEM_LOCATION_TYPE_DEVICE_LOCALITY_DOMAIN;
    return is_on_host ? CUDA_ERROR_NOT_SUPPORTED
                      : change_begin(call, size); // it would escape the pinned quota
}

// Packed and compressed formats count as the smallest of them.
static uint64_t bits_of(CUarray_format format, unsigned channels)
{
    switch (format) {
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8:
        return 8ULL * channels;
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF:
        return 16ULL * channels;
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT:
        return 32ULL * channels;
    default:
        return 4;
    }
}

uint64_t quota_array_bytes(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels)
{
    if (shape->Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING))
        return 0; // its memory comes from cuMemCreate
    bool has_layers = shape->Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
    uint64_t bytes = 0;
    for (unsigned level = 0; level < min_u64(max_u64(levels, 1), 32); level++) {
        uint64_t area =
            mul_sat(max_u64(shape->Width >> level, 1), max_u64(shape->Height >> level, 1));
        uint64_t volume = mul_sat(area, max_u64(shape->Depth >> (has_layers ? 0 : level), 1));
        bytes += mul_sat(volume, bits_of(shape->Format, shape->NumChannels)) / 256;
    }
    return mul_sat(bytes, 32);
}

// Pinned and managed memory reach the driver as registered memory too.
CUresult quota_pin(struct quota_call *call, void *start, size_t size)
{
    return host_charge(HOST_REGISTERED, call->promised = pages_of((uintptr_t)start, size).size);
}

CUresult quota_settle_pin(struct quota_call *call, CUresult result, void *start)
{
    if (result || !charge(HANDLE(HANDLE_host_memory, start), call->promised))
        host_refund(HOST_REGISTERED, call->promised);
    return result;
}

// Programs see their quota as the size of the GPU.
CUresult quota_show_sizes(CUresult result, size_t *total, size_t *available)
{
    if (!result && available && quota_is_limited()) {
        quota_read_pools(result, false);
        quota_measure();
    }
    if (!result)
        show_gpu_limits(quota_own_gpu(), total ? total : &(size_t){0},
                        available ? available : &(size_t){0});
    return result;
}

CUresult quota_show_sizes_32(CUresult result, unsigned *total, unsigned *available)
{
    size_t wide[] = {total && !result ? *total : 0, available && !result ? *available : 0};
    quota_show_sizes(result, &wide[0], &wide[1]);
    if (total && !result)
        *total = (unsigned)wide[0];
    if (available && !result)
        *available = (unsigned)wide[1];
    return result;
}
