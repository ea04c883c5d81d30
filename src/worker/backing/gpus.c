#include "worker/backing/gpus.h"

#include <pthread.h>

const struct room_source *room_source;
_Atomic int backing_gpu_count;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct backing_gpu gpus[SWAP_GPU_LIMIT];
static atomic_bool is_known[SWAP_GPU_LIMIT];

static bool has(CUdevice device, CUdevice_attribute attribute)
{
    int value = 0;
    return !native_driver->cuDeviceGetAttribute(&value, attribute, device) && value;
}

static bool survey(struct backing_gpu *gpu, CUdevice device)
{
    CUuuid uuid;
    size_t size;
    size_t granule = 0;
    int count;
    if (native_driver->cuDeviceGetCount(&count) ||
        native_driver->cuDeviceGetUuid_v2(&uuid, device) ||
        native_driver->cuDeviceTotalMem_v2(&size, device))
        return false;
    backing_gpu_count = (int)min_u64((unsigned)count, SWAP_GPU_LIMIT);
    gpu->properties = (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
        .allocFlags.gpuDirectRDMACapable =
            has(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
        .allocFlags.usage = has(device, CU_DEVICE_ATTRIBUTE_MEM_DECOMPRESS_ALGORITHM_MASK)
                                ? CU_MEM_CREATE_USAGE_HW_DECOMPRESS
                                : 0};
    gpu->can_back = has(device, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) &&
                    has(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) &&
                    !native_driver->cuMemGetAllocationGranularity(
                        &granule, &gpu->properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM) &&
                    granule == FRAME_BYTES;
    gpu->piece_bytes = piece_bytes_for(size);
    gpu->figures = &own_account->swap.gpus[device];
    memcpy(gpu->figures->uuid, &uuid, sizeof uuid);
    gpu->figures->size = size;
    return true;
}

const struct backing_gpu *backing_gpu(CUdevice device)
{
    if ((unsigned)device >= SWAP_GPU_LIMIT)
        return NULL;
    if (!is_known[device]) {
        struct quiet quiet = quiet_begin();
        pthread_mutex_lock(&lock);
        if (!is_known[device])
            is_known[device] = survey(&gpus[device], device);
        pthread_mutex_unlock(&lock);
        quiet_end(quiet);
    }
    return is_known[device] ? &gpus[device] : NULL;
}

// Between GPUs that cannot reach each other, the driver copies such memory only by the calls that
// name both contexts. So a client with several GPUs gets it only where the operator wants swapping.
bool backs_memory_on(CUdevice device)
{
    const struct backing_gpu *gpu = backing_gpu(device);
    return gpu && gpu->can_back && (backing_gpu_count == 1 || swap_is_on());
}

bool read_free(CUdevice device, uint64_t *available)
{
    CUdevice current;
    size_t total;
    return !native_driver->cuCtxGetDevice(&current) && current == device &&
           !native_driver->cuMemGetInfo_v2(available, &total);
}

uint64_t reclaimable_on(CUdevice device)
{
    const struct backing_gpu *gpu = can_claim() ? backing_gpu(device) : NULL;
    return gpu && room_source->ask() ? gpu->figures->reclaimable : 0;
}

CUresult check_sharing(CUdevice device, uint64_t bytes)
{
    const struct swap_gpu *figures = &own_account->swap.gpus[device];
    uint64_t available;
    if (!bytes || !can_claim() || !room_source->ask() || !figures->largest_other ||
        !read_free(device, &available) ||
        available + figures->movable + figures->others_movable >= figures->largest_other + bytes)
        return CUDA_SUCCESS;
    // This stream leads to the client's.
    fprintf(stderr,
            "culvert: warn: out of memory: %zu MiB cannot be shared with another process, since "
            "shared memory is never swapped out and another client needs the room; share less, or "
            "try again when that has ended\n",
            (size_t)(bytes / MIB));
    return CUDA_ERROR_OUT_OF_MEMORY;
}
