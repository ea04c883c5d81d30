#include "device.h"
#include "log.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

static int visible[SIM_DEVICE_LIMIT];
static int visible_count;

// An H100's values, for the features that are simulated. All others are 0.
static const int attributes[CU_DEVICE_ATTRIBUTE_MAX] = {
    [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = MAX_BLOCK_THREADS,
    [CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X] = MAX_BLOCK_THREADS,
    [CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y] = MAX_BLOCK_THREADS,
    [CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z] = MAX_BLOCK_DEPTH,
    [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X] = INT_MAX,
    [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y] = MAX_GRID_HEIGHT,
    [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z] = MAX_GRID_HEIGHT,
    [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK] = DEFAULT_SHARED_BYTES,
    [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN] = MAX_SHARED_BYTES,
    [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR] =
        MAX_SHARED_BYTES + RESERVED_SHARED_BYTES,
    [CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK] = RESERVED_SHARED_BYTES,
    [CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = MULTIPROCESSORS,
    [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR] = MAX_RESIDENT_THREADS,
    [CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR] = MAX_RESIDENT_BLOCKS,
    [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK] = 65536,
    [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR] = 65536,
    [CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY] = 65536,
    [CU_DEVICE_ATTRIBUTE_WARP_SIZE] = 32,
    [CU_DEVICE_ATTRIBUTE_MAX_PITCH] = INT_MAX,
    [CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT] = 512,
    [CU_DEVICE_ATTRIBUTE_TEXTURE_PITCH_ALIGNMENT] = 32,
    [CU_DEVICE_ATTRIBUTE_CLOCK_RATE] = 1980000,
    [CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE] = 2619000,
    [CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH] = 5120,
    [CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE] = 50 << 20,
    [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = 9,
    [CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT] = 3,
    [CU_DEVICE_ATTRIBUTE_GPU_OVERLAP] = 1,
    [CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS] = 1,
    [CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING] = 1,
    [CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY] = 1,
    [CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED] = 1,
    [CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM] = 1,
    [CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY] = 1,
    [CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS] = 1,
    [CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED] = 1,
    [CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH] = 1,
    [CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH] = 1,
    [CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED] = 1,
    [CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS] = 1,
    [CU_DEVICE_ATTRIBUTE_CAN_USE_STREAM_WAIT_VALUE_NOR] = 1,
    [CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED] = 1,
    [CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED] = 1,
    [CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED] = 1,
    // Claimed but not simulated, since the client makes these pools itself.
    [CU_DEVICE_ATTRIBUTE_HOST_MEMORY_POOLS_SUPPORTED] = 1,
    [CU_DEVICE_ATTRIBUTE_HOST_NUMA_MEMORY_POOLS_SUPPORTED] = 1,
    // Claimed but not simulated, so that tests can see the client mask them.
    [CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED] = 1,
    [CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED] = 1,
};

// The device that an entry names by its number or the start of its UUID, or -1.
static int physical_named(const char *entry)
{
    if (strncmp(entry, "GPU-", strlen("GPU-")) != 0) {
        char *end;
        long number = strtol(entry, &end, 10);
        return end != entry && number >= 0 && number < sim_device_count() ? (int)number : -1;
    }
    int found = -1;
    for (int physical = 0; physical < sim_device_count(); physical++) {
        char uuid[SIM_UUID_TEXT_BYTES];
        sim_device_uuid_text(physical, uuid);
        if (strncasecmp(entry, uuid, strcspn(entry, ",")) != 0)
            continue;
        if (found >= 0)
            return -1;
        found = physical;
    }
    return found;
}

CUresult devices_discover(void)
{
    const char *entry = getenv("CUDA_VISIBLE_DEVICES");
    unsigned seen = 0;
    visible_count = 0;
    // The list ends at the first entry that names no device.
    for (entry = entry ? entry : "0,1,2,3,4,5,6,7"; entry;) {
        int physical = physical_named(entry);
        if (physical < 0)
            break;
        REQUIRE(!(seen & 1U << physical), INVALID_DEVICE);
        seen |= 1U << physical;
        visible[visible_count++] = physical;
        entry = strchr(entry, ',');
        entry = entry ? entry + 1 : NULL;
    }
    return visible_count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult device_check(CUdevice device)
{
    return device >= 0 && device < visible_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

int device_physical(CUdevice device)
{
    return visible[device];
}

CUresult cuDeviceGetCount(int *count)
{
    ENTER(NEED_INIT);
    return ANSWER(count, visible_count);
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    ENTER(NEED_INIT);
    TRY(device_check(ordinal));
    return ANSWER(device, ordinal);
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    REQUIRE(name && length > 0, INVALID_VALUE);
    snprintf(name, (size_t)length, SIM_DEVICE_NAME);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    REQUIRE(uuid, INVALID_VALUE);
    sim_device_uuid(visible[device], (uint8_t *)uuid->bytes);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device)
{
    return cuDeviceGetUuid_v2(uuid, device);
}

CUresult cuDeviceGetPCIBusId(char *text, int length, CUdevice device)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    REQUIRE(text && length > 0, INVALID_VALUE);
    snprintf(text, (size_t)length, "0000:%02X:00.0", sim_device_bus(visible[device]));
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    return ANSWER(bytes, sim_device_bytes());
}

CUresult cuDeviceTotalMem(unsigned *bytes, CUdevice device)
{
    size_t total = 0;
    TRY(cuDeviceTotalMem_v2(&total, device));
    return ANSWER(bytes, (unsigned)min_u64(total, UINT_MAX));
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    const CUdevice_attribute first_new = CU_DEVICE_ATTRIBUTE_ATOMIC_REDUCTION_SUPPORTED;
    if (which <= 0 || which >= attribute_limit(first_new, CU_DEVICE_ATTRIBUTE_MAX))
        return log_failure(CUDA_ERROR_INVALID_VALUE, __func__);
    if (which >= first_new)
        return ANSWER(value, 1);
    if (which == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)
        return ANSWER(value, sim_device_bus(visible[device]));
    return ANSWER(value, attributes[which]);
}

CUresult cuDeviceComputeCapability(int *major, int *minor, CUdevice device)
{
    TRY(cuDeviceGetAttribute(major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
    return cuDeviceGetAttribute(minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    TRY(device_check(peer));
    return ANSWER(can, device != peer);
}
