// Events and types for each allocator, under every kind of hook.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "support.h"

#define SIZE (4 * MIB)

#define EXPECT_BORN(start, size, type)                                                             \
    do {                                                                                           \
        EXPECT_EVENT(CULVERT_MEM_ALLOCATED, start, size);                                          \
        EXPECT(checked_type((uint64_t)(start)) == (type));                                         \
        EXPECT(checked_type((uint64_t)(start) + (size)-1) == (type));                              \
    } while (0)

#define EXPECT_GONE(start, size)                                                                   \
    do {                                                                                           \
        EXPECT_EVENT(CULVERT_MEM_RELEASING, start, size);                                          \
        EXPECT(checked_type((uint64_t)(start)) == CULVERT_MEM_HOST);                               \
    } while (0)

static void *map_host(void *place, size_t size)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (place ? MAP_FIXED_NOREPLACE : 0);
    return mmap(place, size, PROT_READ | PROT_WRITE, flags, -1, 0);
}

TEST(driver_device_memory)
{
    record_events();
    use_primary_context();
    CUdeviceptr start = allocate(SIZE);
    EXPECT_BORN(start, SIZE, CULVERT_MEM_DEVICE);
    struct culvert_mem_info info;
    OK(culvert_mem_query((void *)(uintptr_t)(start + MIB), &info));
    EXPECT((uintptr_t)info.base == start && info.size == SIZE && info.device == 0);
    OK(cuMemFree(start));
    EXPECT_GONE(start, SIZE);

    size_t pitch;
    OK(cuMemAllocPitch(&start, &pitch, 1000, 3000, 4));
    EXPECT(pitch > 1000);
    EXPECT_EVENT(CULVERT_MEM_ALLOCATED, start, pitch * 3000);
    EXPECT(checked_type(start + pitch * 2999 + 999) == CULVERT_MEM_DEVICE);
    OK(cuMemFree(start));
    EXPECT_GONE(start, pitch * 3000);

    OK(cuMemAllocManaged(&start, SIZE, CU_MEM_ATTACH_GLOBAL));
    EXPECT_BORN(start, SIZE, CULVERT_MEM_MANAGED);
    OK(cuMemFree(start));
    EXPECT_GONE(start, SIZE);
}

TEST(driver_host_memory)
{
    record_events();
    use_primary_context();
    void *start;
    OK(cuMemAllocHost(&start, SIZE));
    EXPECT_BORN(start, SIZE, CULVERT_MEM_PINNED);
    OK(cuMemFreeHost(start));
    EXPECT_GONE(start, SIZE);
    OK(cuMemHostAlloc(&start, 100, CU_MEMHOSTALLOC_PORTABLE));
    EXPECT_BORN(start, 100, CULVERT_MEM_PINNED);
    OK(cuMemFreeHost(start));
    EXPECT_GONE(start, 100);

    char *page = map_host(NULL, PAGE_BYTES), *part = page + 1024;
    EXPECT(checked_type((uintptr_t)part) == CULVERT_MEM_HOST);
    OK(cuMemHostRegister(part, 1024, 0));
    checked_type((uintptr_t)part - 1);
    EXPECT_BORN(part, 1024, CULVERT_MEM_PINNED);
    checked_type((uintptr_t)part + 1024);
    OK(cuMemHostUnregister(part));
    EXPECT_GONE(part, 1024);
}

TEST(stream_ordered_memory)
{
    record_events();
    use_primary_context();
    CUmemoryPool pool;
    CUdeviceptr first, second;
    OK(cuDeviceGetDefaultMemPool(&pool, 0));
    OK(cuMemAllocAsync(&first, SIZE, NULL));
    EXPECT_BORN(first, SIZE, CULVERT_MEM_DEVICE);
    OK(cuMemAllocFromPoolAsync(&second, MIB, pool, NULL));
    EXPECT_BORN(second, MIB, CULVERT_MEM_DEVICE);
    OK(cuMemFreeAsync(first, NULL));
    EXPECT_EVENT(CULVERT_MEM_RELEASING, first, SIZE);
    struct culvert_mem_info while_queued;
    OK(culvert_mem_query((void *)(uintptr_t)first, &while_queued));
    OK(cuMemFree(second));
    EXPECT_EVENT(CULVERT_MEM_RELEASING, second, MIB);
    OK(cuCtxSynchronize());
    checked_type(first);
    checked_type(second);
}

TEST(mapped_memory)
{
    record_events();
    use_primary_context();
    CUdeviceptr start = reserve(3 * SIZE);
    EXPECT(checked_type(start) == CULVERT_MEM_HOST);
    map_new_memory(start, SIZE);
    map_new_memory(start + SIZE, SIZE);
    EXPECT_BORN(start, SIZE, CULVERT_MEM_DEVICE);
    EXPECT_BORN(start + SIZE, SIZE, CULVERT_MEM_DEVICE);
    EXPECT(checked_type(start + 2 * SIZE) == CULVERT_MEM_HOST);
    OK(cuMemUnmap(start, 2 * SIZE));
    EXPECT_GONE(start, 2 * SIZE);
    EXPECT(checked_type(start + SIZE) == CULVERT_MEM_HOST);
}

TEST(runtime_memory)
{
    record_events();
    void *start;
    size_t pitch;
    OK(cudaMalloc(&start, SIZE));
    EXPECT_BORN(start, SIZE, CULVERT_MEM_DEVICE);
    OK(cudaFree(start));
    EXPECT_GONE(start, SIZE);
    OK(cudaMallocPitch(&start, &pitch, 1000, 3000));
    EXPECT_EVENT(CULVERT_MEM_ALLOCATED, start, pitch * 3000);
    OK(cudaFree(start));
    EXPECT_GONE(start, pitch * 3000);
    struct cudaPitchedPtr volume;
    OK(cudaMalloc3D(&volume, (struct cudaExtent){1024, 32, 64}));
    EXPECT_BORN(volume.ptr, volume.pitch * 32 * 64, CULVERT_MEM_DEVICE);
    OK(cudaMallocManaged(&start, SIZE, cudaMemAttachGlobal));
    EXPECT_BORN(start, SIZE, CULVERT_MEM_MANAGED);
    OK(cudaFree(start));
    EXPECT_GONE(start, SIZE);
    OK(cudaMallocHost(&start, SIZE));
    EXPECT_BORN(start, SIZE, CULVERT_MEM_PINNED);
    OK(cudaFreeHost(start));
    EXPECT_GONE(start, SIZE);
    start = map_host(NULL, SIZE);
    OK(cudaHostRegister(start, SIZE, 0));
    EXPECT_BORN(start, SIZE, CULVERT_MEM_PINNED);
    OK(cudaHostUnregister(start));
    EXPECT_GONE(start, SIZE);
    OK(cudaMallocAsync(&start, SIZE, NULL));
    EXPECT_BORN(start, SIZE, CULVERT_MEM_DEVICE);
    OK(cudaFreeAsync(start, NULL));
    EXPECT_EVENT(CULVERT_MEM_RELEASING, start, SIZE);
    OK(cudaDeviceReset());
    EXPECT_GONE(volume.ptr, volume.pitch * 32 * 64);
}

static void *find_function(const char *name, int version, cuuint64_t flags)
{
    void *function = NULL;
    __typeof__(cuGetProcAddress) *find = NULL;
    OK(cuGetProcAddress("cuGetProcAddress", (void **)&find, 12000, 0, NULL));
    OK(find(name, &function, version, flags, NULL));
    EXPECT(function);
    return function;
}

static void allocate_and_free_with(CUresult (*get)(CUdeviceptr *, size_t, CUstream),
                                   CUresult (*give_back)(CUdeviceptr, CUstream))
{
    CUdeviceptr start;
    OK(get(&start, SIZE, NULL));
    EXPECT_BORN(start, SIZE, CULVERT_MEM_DEVICE);
    OK(give_back(start, NULL));
    EXPECT_EVENT(CULVERT_MEM_RELEASING, start, SIZE);
}

TEST(functions_found_at_run_time)
{
    record_events();
    use_primary_context();
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    allocate_and_free_with(dlsym(library, "cuMemAlloc_v2"), dlsym(RTLD_NEXT, "cuMemFree_v2"));
    allocate_and_free_with(dlsym(RTLD_DEFAULT, "cuMemAllocAsync_ptsz"),
                           dlsym(library, "cuMemFreeAsync_ptsz"));
    allocate_and_free_with(find_function("cuMemAlloc", 3020, 0),
                           find_function("cuMemFree", CUDA_VERSION, 0));
    cuuint64_t per_thread = CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    allocate_and_free_with(find_function("cuMemAllocAsync", 11020, per_thread),
                           find_function("cuMemFreeAsync", 12080, per_thread));
}

TEST(library_loaded_later)
{
    record_events();
    use_primary_context();
    char program[PATH_MAX], path[PATH_MAX];
    EXPECT(realpath("/proc/self/exe", program));
    snprintf(path, sizeof path, "%s/libmem-test-plugin.so", dirname(program));
    void *plugin = dlopen(path, RTLD_NOW);
    EXPECT(plugin);
    CUdeviceptr start = *(CUdeviceptr *)dlsym(plugin, "allocated_by_constructor");
    EXPECT_BORN(start, MIB, CULVERT_MEM_DEVICE);
    OK(dlclose(plugin));
    EXPECT_EVENT(CULVERT_MEM_RELEASING, start, MIB);
}

TEST(memory_from_before_the_hooks)
{
    use_primary_context();
    CUdeviceptr device = allocate(SIZE), never_asked = allocate(SIZE), mapped = reserve(2 * SIZE);
    CUdeviceptr managed, pooled;
    char *pinned, *page = map_host(NULL, PAGE_BYTES);
    OK(cuMemFree(allocate(SIZE))); // so that the loader has bound this call
    OK(cuMemAllocManaged(&managed, SIZE, CU_MEM_ATTACH_GLOBAL));
    OK(cuMemAllocAsync(&pooled, SIZE, NULL));
    OK(cuMemAllocHost((void **)&pinned, SIZE));
    OK(cuMemHostRegister(page + 64, 64, 0));
    map_new_memory(mapped, SIZE);
    record_events();
    EXPECT(checked_type(device + 1) == CULVERT_MEM_DEVICE);
    EXPECT(checked_type(managed + 1) == CULVERT_MEM_MANAGED);
    EXPECT(checked_type(pooled + 1) == CULVERT_MEM_DEVICE);
    EXPECT(checked_type((uintptr_t)pinned + 1) == CULVERT_MEM_PINNED);
    checked_type((uintptr_t)page);
    EXPECT(checked_type((uintptr_t)page + 64) == CULVERT_MEM_PINNED);
    EXPECT(checked_type(mapped) == CULVERT_MEM_DEVICE);
    EXPECT(checked_type(mapped + SIZE) == CULVERT_MEM_HOST);
    OK(cuMemFree(never_asked));
    EXPECT_GONE(never_asked, SIZE);
    OK(cuMemUnmap(mapped, SIZE));
    EXPECT_GONE(mapped, SIZE);
    OK(cuDevicePrimaryCtxRelease(0));
    EXPECT_GONE(device, SIZE);
}

TEST(address_freed_and_reused)
{
    record_events();
    use_primary_context();
    CUdeviceptr start = allocate(SIZE);
    EXPECT_BORN(start, SIZE, CULVERT_MEM_DEVICE);
    OK(cuMemFree(start));
    EXPECT_GONE(start, SIZE);
    CUdeviceptr again = allocate(SIZE);
    EXPECT_BORN(again, SIZE, CULVERT_MEM_DEVICE);
    checked_type(start);

    // Here the reuse is certain, and the size changes.
    start = reserve(SIZE);
    for (size_t size = SIZE; size >= SIZE / 2; size /= 2) {
        struct culvert_mem_info info;
        map_new_memory(start, size);
        EXPECT_BORN(start, size, CULVERT_MEM_DEVICE);
        OK(culvert_mem_query((void *)(uintptr_t)start, &info));
        EXPECT(info.size == size);
        checked_type(start + SIZE - 1);
        OK(cuMemUnmap(start, size));
        EXPECT_GONE(start, size);
    }
}

TEST(context_ends)
{
    record_events();
    use_primary_context();
    CUdeviceptr kept = allocate(SIZE), mapped = reserve(SIZE);
    CUcontext context;
    void *pinned;
    OK(cuCtxCreate(&context, NULL, 0, 0));
    CUdeviceptr lost = allocate(SIZE);
    OK(cuMemAllocHost(&pinned, SIZE));
    map_new_memory(mapped, SIZE);
    EXPECT_BORN(kept, SIZE, CULVERT_MEM_DEVICE);
    EXPECT_BORN(lost, SIZE, CULVERT_MEM_DEVICE);
    EXPECT_BORN(pinned, SIZE, CULVERT_MEM_PINNED);
    EXPECT_BORN(mapped, SIZE, CULVERT_MEM_DEVICE);
    OK(cuCtxDestroy(context));
    EXPECT_GONE(lost, SIZE);
    EXPECT_GONE(pinned, SIZE);
    EXPECT(!take_event(mapped).span.size && checked_type(mapped) == CULVERT_MEM_DEVICE);

    use_primary_context();
    OK(cuDevicePrimaryCtxRelease(0));
    EXPECT(!take_event(kept).span.size && checked_type(kept) == CULVERT_MEM_DEVICE);
    OK(cuDevicePrimaryCtxRelease(0));
    EXPECT_GONE(kept, SIZE);
}

TEST(release_that_does_not_happen)
{
    use_primary_context(); // a retain that the hooks do not see
    record_events();
    use_primary_context();
    CUdeviceptr start = allocate(SIZE);
    EXPECT_BORN(start, SIZE, CULVERT_MEM_DEVICE);
    EXPECT(cuMemFree(start + 4096) == CUDA_ERROR_INVALID_VALUE);
    EXPECT(take_event(start).kind == CULVERT_MEM_RELEASING);
    EXPECT_BORN(start, SIZE, CULVERT_MEM_DEVICE);
    OK(cuDevicePrimaryCtxRelease(0));
    EXPECT(take_event(start).kind == CULVERT_MEM_RELEASING);
    EXPECT_BORN(start, SIZE, CULVERT_MEM_DEVICE);
    OK(cuDevicePrimaryCtxReset(0));
    EXPECT_GONE(start, SIZE);
}

TEST(module_variable)
{
    static const char source[] = ".version 7.0\n.target sm_75\n.address_size 64\n"
                                 ".visible .global .align 4 .u32 device_total;\n";
    record_events();
    use_primary_context();
    CUmodule module;
    CUdeviceptr start;
    OK(cuModuleLoadData(&module, source));
    OK(cuModuleGetGlobal(&start, NULL, module, "device_total"));
    EXPECT(checked_type(start) == CULVERT_MEM_DEVICE);
    OK(cuModuleUnload(module));
    // A driver may keep the memory for its next module.
    EXPECT(checked_type(start) != CULVERT_MEM_HOST ||
           take_event(start).kind == CULVERT_MEM_RELEASING);
}

static void free_another(void *user, enum culvert_mem_event event, void *start, size_t size)
{
    CUdeviceptr *other = user, victim = *other;
    EXPECT(size && checked_type((uintptr_t)start) == CULVERT_MEM_DEVICE);
    EXPECT(culvert_mem_unsubscribe(free_another, user) == CULVERT_MEM_INVALID);
    if (event == CULVERT_MEM_RELEASING && victim) {
        *other = 0;
        OK(cuMemFree(victim));
    }
}

TEST(listener_calls_the_driver)
{
    record_events();
    use_primary_context();
    CUdeviceptr first = allocate(SIZE), second = allocate(SIZE), to_free = second;
    EXPECT_BORN(first, SIZE, CULVERT_MEM_DEVICE);
    EXPECT_BORN(second, SIZE, CULVERT_MEM_DEVICE);
    OK(culvert_mem_subscribe(free_another, &to_free));
    OK(cuMemFree(first));
    EXPECT_GONE(first, SIZE); // though the listener asked about it during the release
    EXPECT_GONE(second, SIZE);
    OK(culvert_mem_unsubscribe(free_another, &to_free));
    EXPECT(culvert_mem_unsubscribe(free_another, &to_free) == CULVERT_MEM_INVALID);
    to_free = allocate(SIZE);
    OK(cuMemFree(allocate(SIZE)));
    EXPECT(to_free);
}

static void release_primary_once(void *user, enum culvert_mem_event event, void *start, size_t size)
{
    bool *done = user;
    if (!*done) {
        *done = true;
        OK(cuDevicePrimaryCtxRelease(0));
    }
}

TEST(listener_ends_another_context)
{
    record_events();
    use_primary_context();
    CUdeviceptr in_primary = allocate(SIZE);
    EXPECT_BORN(in_primary, SIZE, CULVERT_MEM_DEVICE);
    CUcontext context;
    OK(cuCtxCreate(&context, NULL, 0, 0));
    allocate(SIZE);
    static bool done;
    OK(culvert_mem_subscribe(release_primary_once, &done));
    OK(cuCtxDestroy(context));
    EXPECT_GONE(in_primary, SIZE);
}

static void churn(unsigned number)
{
    use_primary_context();
    for (size_t round = 0; round < 40; round++) {
        size_t size = (number + 1) * PAGE_BYTES;
        bool managed = (round + number) % 4 == 0;
        CUdeviceptr start;
        struct culvert_mem_info info;
        OK(managed ? cuMemAllocManaged(&start, size, CU_MEM_ATTACH_GLOBAL)
                   : cuMemAlloc(&start, size));
        EXPECT(checked_type(start) == (managed ? CULVERT_MEM_MANAGED : CULVERT_MEM_DEVICE));
        OK(culvert_mem_query((void *)(uintptr_t)start, &info));
        EXPECT((uintptr_t)info.base == start && info.size == size);
        OK(cuMemFree(start));
        OK(culvert_mem_query((void *)(uintptr_t)start, &info)); // races with its next owner
    }
}

TEST(threads_reuse_each_others_addresses)
{
    record_events();
    run_on_threads(8, churn);
}
