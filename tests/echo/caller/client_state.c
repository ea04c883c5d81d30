// Calls that the client serves from its own records: host memory, contexts and error texts.
#include <sys/mman.h>

#include "caller/cases.h"

#define BLOCK_BYTES (3 * PAGE_BYTES)

static void check_mapped(char *memory, unsigned wanted_flags)
{
    unsigned flags = 0;
    CUdeviceptr address = 0;
    EXPECT(CUDA_SUCCESS, cuMemHostGetFlags, &flags, memory + 1);
    EXPECT(CUDA_SUCCESS, cuMemHostGetDevicePointer_v2, &address, memory + 1, 0);
    CHECK(flags == (wanted_flags | CU_MEMHOSTALLOC_DEVICEMAP));

    // Only the driver's own note of the bytes shows that they are at that address in the worker.
    struct script script = {.watched = "cuMemcpyAsync"};
    memory[1] = 0x5a;
    for (int pass = 0; pass < 2; pass++) {
        EXPECT(CUDA_SUCCESS, cuLogsDumpToMemory, NULL, (char *)&script, &(size_t){sizeof script},
               SCRIPT_FLAGS);
        EXPECT(CUDA_SUCCESS, cuMemcpyAsync, seed_address(), (uintptr_t)memory + 1, 1, NULL);
    }
    CHECK(address && strstr(script.notes, "row[1]=5a"));
}

CLIENT_CASE(pinned_memory_is_shared_with_the_driver)
{
    void *plain = NULL;
    void *portable = NULL;
    EXPECT(CUDA_SUCCESS, cuMemAllocHost_v2, &plain, BLOCK_BYTES);
    EXPECT(CUDA_SUCCESS, cuMemHostAlloc, &portable, MIB, CU_MEMHOSTALLOC_PORTABLE);
    check_mapped(plain, 0);
    check_mapped(portable, CU_MEMHOSTALLOC_PORTABLE);
    EXPECT(CUDA_SUCCESS, cuMemFreeHost, plain);
    EXPECT(CUDA_SUCCESS, cuMemFreeHost, portable);
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuMemFreeHost, plain);
}

CLIENT_CASE(registered_memory_is_shared_with_the_driver)
{
    char *pages =
        mmap(NULL, BLOCK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(CUDA_SUCCESS, cuMemHostRegister, pages, PAGE_BYTES, 0);
    EXPECT(CUDA_SUCCESS, cuMemHostRegister_v2, pages + PAGE_BYTES, 100,
           CU_MEMHOSTREGISTER_PORTABLE);
    check_mapped(pages, 0);
    check_mapped(pages + PAGE_BYTES, CU_MEMHOSTALLOC_PORTABLE);
    EXPECT(CUDA_SUCCESS, cuMemHostUnregister, pages);
    EXPECT(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, cuMemHostUnregister, pages);
}

static int range_attribute(CUmem_range_attribute attribute, CUdeviceptr start, size_t size)
{
    int value = INT32_MAX;
    EXPECT(CUDA_SUCCESS, cuMemRangeGetAttribute, &value, sizeof value, attribute, start, size);
    return value;
}

CLIENT_CASE(managed_memory_keeps_its_advice_by_the_page)
{
    CUdeviceptr start = 0;
    size_t size = BLOCK_BYTES;
    EXPECT(CUDA_SUCCESS, cuMemAllocManaged, &start, size, CU_MEM_ATTACH_GLOBAL);
    EXPECT(CUDA_SUCCESS, cuMemAdvise, start, PAGE_BYTES, CU_MEM_ADVISE_SET_READ_MOSTLY, 0);
    EXPECT(CUDA_SUCCESS, cuMemPrefetchAsync, start, PAGE_BYTES, CU_DEVICE_CPU, NULL);
    CHECK(range_attribute(CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY, start, PAGE_BYTES) == 1);
    CHECK(range_attribute(CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY, start, size) == 0);
    CUmem_range_attribute prefetched = CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION;
    CHECK(range_attribute(prefetched, start, PAGE_BYTES) == CU_DEVICE_CPU);
    CHECK(range_attribute(prefetched, start, size) == CU_DEVICE_INVALID);

    EXPECT(CUDA_SUCCESS, cuMemDiscardBatchAsync, &start, &size, 1, 0, CU_STREAM_PER_THREAD);
    EXPECT(CUDA_SUCCESS, cuMemDiscardBatchAsync_ptsz, &start, &size, 1, 0, NULL);
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuMemDiscardBatchAsync, &start, &size, 1, 0, NULL);
    size++;
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuMemDiscardBatchAsync_ptsz, &start, &size, 1, 0, NULL);
}

CLIENT_CASE(both_versions_of_push_and_pop_use_one_stack)
{
    CUcontext first = seed_pointer();
    CUcontext second = seed_pointer();
    CUcontext top = NULL;
    EXPECT(CUDA_SUCCESS, cuCtxPushCurrent, first);
    EXPECT(CUDA_SUCCESS, cuCtxPushCurrent_v2, second);
    EXPECT(CUDA_SUCCESS, cuCtxPopCurrent, &top);
    CHECK(top == second);
    EXPECT(CUDA_SUCCESS, cuCtxGetCurrent, &top);
    CHECK(top == first);
    EXPECT(CUDA_SUCCESS, cuCtxPopCurrent_v2, NULL);
    EXPECT(CUDA_SUCCESS, cuCtxGetCurrent, &top);
    CHECK(top != first && top != second);
}

CASE(an_error_is_described_in_the_drivers_words)
{
    const char *text = NULL;
    TRY(cuGetErrorString, CUDA_ERROR_NOT_FOUND, &text);
    puts(text);
    TRY(cuGetErrorString, CUDA_ERROR_UNKNOWN + 1, &text);
}
