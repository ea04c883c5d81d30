// Host memory from cuMemCreate. The simulator has none, so these are actors that
// test_host_memory.py runs through culvert. They use the Channel of processes.cu.
#include <fcntl.h>

#include "cases.h"

constexpr size_t HOST_GRANULE = 2 * MIB;
constexpr size_t WORDS_IN_GRANULE = HOST_GRANULE / sizeof(uint32_t);
static const CUmemAccessDesc FIRST_DEVICE_WRITES = {{CU_MEM_LOCATION_TYPE_DEVICE, 0},
                                                    CU_MEM_ACCESS_FLAGS_PROT_READWRITE};

static CUmemAllocationProp on_first_node(bool is_shareable = false)
{
    return {CU_MEM_ALLOCATION_TYPE_PINNED,
            is_shareable ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_NONE,
            {CU_MEM_LOCATION_TYPE_HOST_NUMA, 0}};
}

static CUmemGenericAllocationHandle new_granule(CUmemAllocationProp wanted = on_first_node())
{
    CUmemGenericAllocationHandle handle;
    OK(cuMemCreate(&handle, HOST_GRANULE, &wanted, 0));
    return handle;
}

static CUdeviceptr reserve_granules(size_t count)
{
    CUdeviceptr start;
    OK(cudaSetDevice(0));
    OK(cuMemAddressReserve(&start, count * HOST_GRANULE, 0, 0, 0));
    return start;
}

static uint32_t *map_granule(CUdeviceptr address, CUmemGenericAllocationHandle handle,
                             bool is_on_host = true)
{
    CUmemAccessDesc grants[] = {FIRST_DEVICE_WRITES,
                                {on_first_node().location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}};
    OK(cuMemMap(address, HOST_GRANULE, 0, handle, 0));
    OK(cuMemSetAccess(address, HOST_GRANULE, grants, 1 + is_on_host));
    return (uint32_t *)address;
}

ACTOR(host_mappings_are_reached_by_the_cpu_kernels_and_copies)
{
    CUdeviceptr start = reserve_granules(3);
    uint32_t *words = map_granule(start, new_granule()), *device = device_words(2);
    map_granule(start + HOST_GRANULE, new_granule());
    uint32_t *edge = words + WORDS_IN_GRANULE - 1;
    edge[0] = 5;
    edge[1] = 6;
    add_to_words(words, 2 * WORDS_IN_GRANULE, 10);
    OK(cudaMemcpyAsync(device, edge, 2 * sizeof *edge, cudaMemcpyDefault));
    fold_word<<<1, 1>>>(device + 1, 1);
    OK(cudaMemcpyAsync(edge, device, 2 * sizeof *edge, cudaMemcpyDefault));
    OK(cudaDeviceSynchronize());
    EXPECT(edge[-1] == 10 && edge[0] == 15 && edge[1] == folded(16, 1) && edge[2] == 10);

    unsigned type;
    unsigned long long access;
    OK(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, start + 8));
    OK(UNLINKED(cuMemGetAccess)(&access, &FIRST_DEVICE_WRITES.location, start));
    EXPECT(type == CU_MEMORYTYPE_HOST && access == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    OK(cuMemUnmap(start, 2 * HOST_GRANULE));
    OK(cuMemAddressFree(start, 3 * HOST_GRANULE));
}

ACTOR(host_mappings_keep_their_contents_and_make_way_for_device_memory)
{
    CUdeviceptr start = reserve_granules(2);
    CUmemGenericAllocationHandle handle = new_granule(), again;
    store_word<<<1, 1>>>(map_granule(start, handle), 3);
    OK(cudaDeviceSynchronize());
    OK(cuMemRelease(handle));
    OK(cuMemRetainAllocationHandle(&again, (void *)start));
    OK(cuMemUnmap(start, HOST_GRANULE));

    CUmemAllocationProp properties;
    OK(UNLINKED(cuMemGetAllocationPropertiesFromHandle)(&properties, again));
    EXPECT_EQ(properties.location.type, CU_MEM_LOCATION_TYPE_HOST_NUMA);
    properties.location = FIRST_DEVICE_WRITES.location;
    uint32_t *on_device = map_granule(start, new_granule(properties), false);
    uint32_t *moved = map_granule(start + HOST_GRANULE, again);
    store_word<<<1, 1>>>(on_device, 8);
    fold_word<<<1, 1>>>(moved, 1);
    EXPECT(read_word(on_device) == 8 && *moved == folded(3, 1));

    OK(cudaDeviceReset());
    fold_word<<<1, 1>>>(moved, 2);
    OK(cudaDeviceSynchronize());
    EXPECT_EQ(*moved, folded(folded(3, 1), 2));
}

ACTOR(host_mappings_refuse_mistakes)
{
    CUdeviceptr start = reserve_granules(2);
    CUmemAllocationProp wanted = on_first_node();
    CUmemGenericAllocationHandle handle = new_granule(), other;
    int descriptor;
    EXPECT_EQ(cuMemCreate(&other, PAGE, &wanted, 0), CUDA_ERROR_INVALID_VALUE);
    EXPECT(cuMemMap(start, 2 * HOST_GRANULE, 0, handle, 0));
    EXPECT(cuMemMap(start + PAGE, HOST_GRANULE, 0, handle, 0));
    EXPECT(cuMemMap((CUdeviceptr)map_words(HOST_GRANULE), HOST_GRANULE, 0, handle, 0));
    EXPECT(cuMemExportToShareableHandle(&descriptor, handle,
                                        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    uint32_t *words = map_granule(start, handle);
    *words = 9;
    EXPECT(cuMemMap(start, HOST_GRANULE, 0, new_granule(), 0));
    EXPECT(cuMemUnmap(start, PAGE) && cuMemFreeHost(words));
    EXPECT(cuMemAddressFree(start, 2 * HOST_GRANULE));
    EXPECT_EQ(read_word(words), 9);
}

// As NCCL's processes on one machine do.
ACTOR(share_a_host_mapping_with_a_child)
{
    Channel channel;
    pid_t child = channel.start_child([&] {
        char path[64];
        snprintf(path, sizeof path, "/proc/%d/fd/%d", getppid(), channel.receive<int>(CHILD));
        CUdeviceptr start = reserve_granules(1);
        CUmemGenericAllocationHandle handle;
        OK(cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)open(path, O_RDWR),
                                          CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
        fold_word<<<1, 1>>>(map_granule(start, handle), 7);
        OK(cudaDeviceSynchronize());
    });
    CUdeviceptr start = reserve_granules(2);
    CUmemGenericAllocationHandle handle = new_granule(on_first_node(true));
    uint32_t *words = map_granule(start, handle), *same = map_granule(start + HOST_GRANULE, handle);
    int descriptor;
    *words = 1;
    OK(cuMemExportToShareableHandle(&descriptor, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                    0));
    channel.send(PARENT, descriptor);
    expect_success_of(child);
    EXPECT(*words == folded(1, 7) && read_word(same) == *words);
}
