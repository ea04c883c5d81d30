// What a context owns: plain memory, arrays and pinned memory.
#include <stdlib.h>

#include "worker/quota.h"
#include "worker/quota_parts.h"

#define ARRAY_ALIGNMENT (64 * KIB)

enum kind {
    PLAIN,
    PLAIN_32_BIT, // each context of the first version has its own addresses
    ARRAY,
    PINNED,
    KIND_COUNT
};

struct item {
    enum kind kind;
    context_key context;
    struct span span;
};

_Thread_local bool quota_pages_are_charged;

static struct handle_map items[KIND_COUNT];
// Plain allocations share granules, and a granule is held while any of them lives.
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

// What the item's coming (1) or going (-1) changes. Needs the lock.
static int64_t growth_by(const struct item *item, int step)
{
    if (item->kind != PLAIN)
        return step * (int64_t)item->span.size;
    uint64_t first = item->span.start / GRANULE_BYTES;
    uint64_t last = (item->span.start + item->span.size - 1) / GRANULE_BYTES;
    uint64_t granules = count_user(first, step);
    if (last > first)
        granules += last - first - 1 + count_user(last, step);
    return step * (int64_t)(granules * GRANULE_BYTES);
}

// False if the host's memory ran out.
static bool keep(enum kind kind, uint64_t key, uint64_t size, int64_t *growth)
{
    struct item *item = malloc(sizeof *item);
    if (!item)
        return false;
    *item = (struct item){kind, context_in_use(), {key, size}};
    pthread_mutex_lock(&quota_lock);
    bool kept = handle_map_put(&items[kind], key, item);
    if (kept)
        *growth = growth_by(item, 1);
    pthread_mutex_unlock(&quota_lock);
    if (!kept)
        free(item);
    return kept;
}

// Ends the change of a call that made something. False if the caller must destroy it.
static bool admit(struct change *change, enum kind kind, uint64_t key, uint64_t size)
{
    int64_t growth = 0;
    bool kept = !key || !size || keep(kind, key, size, &growth);
    return change_end(change, growth) && kept;
}

// Taken before the call, since the driver may give the key to another thread at once.
struct release {
    struct item *item;
    struct change change;
};

static struct release release_begin(enum kind kind, uint64_t key)
{
    struct release release;
    pthread_mutex_lock(&quota_lock);
    release.item = key ? handle_map_take(&items[kind], key) : NULL;
    pthread_mutex_unlock(&quota_lock);
    if (release.item)
        change_begin(&release.change, 0);
    return release;
}

static CUresult release_end(struct release release, CUresult result)
{
    struct item *item = release.item;
    if (!item)
        return result;
    pthread_mutex_lock(&quota_lock);
    bool stays = result && handle_map_put(&items[item->kind], item->span.start, item);
    int64_t growth = stays ? 0 : growth_by(item, -1);
    pthread_mutex_unlock(&quota_lock);
    if (!stays && item->kind == PINNED) {
        pinned_refund(item->span.size);
        growth = 0;
    }
    change_end(&release.change, growth);
    if (!stays)
        free(item);
    return result;
}

struct ending {
    context_key context;
    int64_t growth;
};

static bool drop_if_in(void *value, void *argument)
{
    struct item *item = value;
    struct ending *ending = argument;
    if (item->context != ending->context)
        return false;
    if (item->kind == PINNED)
        pinned_refund(item->span.size);
    else
        ending->growth += growth_by(item, -1);
    free(item);
    return true;
}

void memory_end_context(context_key context)
{
    struct ending ending = {context, 0};
    pthread_mutex_lock(&quota_lock);
    for (int kind = 0; kind < KIND_COUNT; kind++)
        handle_map_sweep(&items[kind], drop_if_in, &ending);
    pthread_mutex_unlock(&quota_lock);
    quota_adjust(ending.growth);
}

static CUresult free_plain(CUdeviceptr start)
{
    struct release release = release_begin(PLAIN, start);
    return release.item ? release_end(release, below->cuMemFree_v2(start)) : pools_free(start);
}

CUresult memory_free_async(CUdeviceptr start, CUstream stream)
{
    struct release release = release_begin(PLAIN, start);
    return release_end(release, below->cuMemFreeAsync(start, stream));
}

static CUresult admit_plain(struct change *change, CUresult result, CUdeviceptr *start, size_t size)
{
    if (admit(change, PLAIN, result || !start ? 0 : *start, size) || !start)
        return result;
    free_plain(*start);
    *start = 0;
    return quota_refuse(size);
}

// The rest may fit in a granule that is held already.
static uint64_t least_for(uint64_t size)
{
    return round_down(size, GRANULE_BYTES);
}

static CUresult allocate(CUdeviceptr *start, size_t size)
{
    struct change change;
    CUresult result = change_begin(&change, least_for(size));
    return result ? result : admit_plain(&change, below->cuMemAlloc_v2(start, size), start, size);
}

static CUresult allocate_pitched(CUdeviceptr *start, size_t *pitch, size_t width, size_t height,
                                 unsigned element_size)
{
    struct change change;
    CUresult result = change_begin(&change, least_for(times(width, height)));
    if (result)
        return result;
    result = below->cuMemAllocPitch_v2(start, pitch, width, height, element_size);
    return admit_plain(&change, result, start, (result || !pitch ? width : *pitch) * height);
}

static uint64_t key_32_bit(CUdeviceptr_v1 start)
{
    return hash_word(hash_word(0, context_in_use()), start);
}

static CUresult free_32_bit(CUdeviceptr_v1 start)
{
    struct release release = release_begin(PLAIN_32_BIT, key_32_bit(start));
    return release_end(release, below->cuMemFree(start));
}

static CUresult admit_32_bit(struct change *change, CUresult result, const CUdeviceptr_v1 *start,
                             uint64_t size)
{
    uint64_t key = result || !start ? 0 : key_32_bit(*start);
    if (admit(change, PLAIN_32_BIT, key, round_up(size, PAGE_BYTES)) || !start)
        return result;
    free_32_bit(*start);
    return quota_refuse(size);
}

static CUresult allocate_32_bit(CUdeviceptr_v1 *start, unsigned size)
{
    struct change change;
    CUresult result = change_begin(&change, least_for(size));
    return result ? result : admit_32_bit(&change, below->cuMemAlloc(start, size), start, size);
}

static CUresult allocate_pitched_32_bit(CUdeviceptr_v1 *start, unsigned *pitch, unsigned width,
                                        unsigned height, unsigned element_size)
{
    struct change change;
    CUresult result = change_begin(&change, least_for(times(width, height)));
    if (result)
        return result;
    result = below->cuMemAllocPitch(start, pitch, width, height, element_size);
    return admit_32_bit(&change, result, start, times(result || !pitch ? width : *pitch, height));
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

static uint64_t array_bytes(CUDA_ARRAY3D_DESCRIPTOR shape, unsigned levels)
{
    if (shape.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING))
        return 0; // its memory comes from cuMemCreate
    bool has_layers = shape.Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
    uint64_t bytes = 0;
    for (unsigned level = 0; level < smaller(larger(levels, 1), 32); level++) {
        uint64_t area = times(larger(shape.Width >> level, 1), larger(shape.Height >> level, 1));
        uint64_t volume = times(area, larger(shape.Depth >> (has_layers ? 0 : level), 1));
        bytes += times(volume, bits_of(shape.Format, shape.NumChannels)) / 256;
    }
    return times(bytes, 32);
}

static CUresult destroy_array(CUarray array)
{
    struct release release = release_begin(ARRAY, (uintptr_t)array);
    return release_end(release, below->cuArrayDestroy(array));
}

static CUresult destroy_mipmap(CUmipmappedArray array)
{
    struct release release = release_begin(ARRAY, (uintptr_t)array);
    return release_end(release, below->cuMipmappedArrayDestroy(array));
}

static uint64_t array_charge(uint64_t size)
{
    return round_up(larger(size, 1), ARRAY_ALIGNMENT);
}

static CUresult admit_array(struct change *change, CUresult result, CUarray *array, uint64_t size)
{
    if (admit(change, ARRAY, result || !array ? 0 : (uintptr_t)*array, array_charge(size)) ||
        !array)
        return result;
    destroy_array(*array);
    return quota_refuse(size);
}

#define BYTES_OF(shape, depth, flags)                                                              \
    ((shape)                                                                                       \
         ? array_bytes((CUDA_ARRAY3D_DESCRIPTOR){(shape)->Width, (shape)->Height, depth,           \
                                                 (shape)->Format, (shape)->NumChannels, flags},    \
                       1)                                                                          \
         : 0)

static CUresult create_array_v1(CUarray *array, const CUDA_ARRAY_DESCRIPTOR_v1 *shape)
{
    struct change change;
    uint64_t size = BYTES_OF(shape, 0, 0);
    CUresult result = change_begin(&change, least_for(size));
    return result ? result : admit_array(&change, below->cuArrayCreate(array, shape), array, size);
}

static CUresult create_array(CUarray *array, const CUDA_ARRAY_DESCRIPTOR *shape)
{
    struct change change;
    uint64_t size = BYTES_OF(shape, 0, 0);
    CUresult result = change_begin(&change, least_for(size));
    return result ? result
                  : admit_array(&change, below->cuArrayCreate_v2(array, shape), array, size);
}

static CUresult create_volume_v1(CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR_v1 *shape)
{
    struct change change;
    uint64_t size = BYTES_OF(shape, shape->Depth, shape->Flags);
    CUresult result = change_begin(&change, least_for(size));
    return result ? result
                  : admit_array(&change, below->cuArray3DCreate(array, shape), array, size);
}

static CUresult create_volume(CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape)
{
    struct change change;
    uint64_t size = shape ? array_bytes(*shape, 1) : 0;
    CUresult result = change_begin(&change, least_for(size));
    return result ? result
                  : admit_array(&change, below->cuArray3DCreate_v2(array, shape), array, size);
}

static CUresult create_mipmap(CUmipmappedArray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape,
                              unsigned levels)
{
    struct change change;
    uint64_t size = shape ? array_bytes(*shape, levels) : 0;
    CUresult result = change_begin(&change, least_for(size));
    if (result)
        return result;
    result = below->cuMipmappedArrayCreate(array, shape, levels);
    if (admit(&change, ARRAY, result || !array ? 0 : (uintptr_t)*array, array_charge(size)) ||
        !array)
        return result;
    destroy_mipmap(*array);
    return quota_refuse(size);
}

// Pinned and managed memory reach the driver as registered memory too.
static CUresult register_host(void *start, size_t size, unsigned flags)
{
    if (quota_pages_are_charged)
        return below->cuMemHostRegister_v2(start, size, flags);
    uint64_t bytes = pages_of((uintptr_t)start, size).size;
    int64_t growth;
    CUresult result = pinned_charge(bytes);
    if (result)
        return result;
    result = below->cuMemHostRegister_v2(start, size, flags);
    if (!result && start && !keep(PINNED, (uintptr_t)start, bytes, &growth)) {
        below->cuMemHostUnregister(start);
        result = CUDA_ERROR_OUT_OF_MEMORY;
    }
    if (result || !start)
        pinned_refund(bytes);
    return result;
}

static CUresult unregister_host(void *start)
{
    struct release release = release_begin(PINNED, (uintptr_t)start);
    return release_end(release, below->cuMemHostUnregister(start));
}

void quota_wrap_memory(struct driver *table)
{
    table->cuMemAlloc_v2 = allocate;
    table->cuMemAllocPitch_v2 = allocate_pitched;
    table->cuMemFree_v2 = free_plain;
    table->cuMemAlloc = allocate_32_bit;
    table->cuMemAllocPitch = allocate_pitched_32_bit;
    table->cuMemFree = free_32_bit;
    table->cuArrayCreate = create_array_v1;
    table->cuArrayCreate_v2 = create_array;
    table->cuArray3DCreate = create_volume_v1;
    table->cuArray3DCreate_v2 = create_volume;
    table->cuMipmappedArrayCreate = create_mipmap;
    table->cuArrayDestroy = destroy_array;
    table->cuMipmappedArrayDestroy = destroy_mipmap;
    table->cuMemHostRegister_v2 = register_host;
    table->cuMemHostUnregister = unregister_host;
}
