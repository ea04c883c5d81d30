// The IPC cache, against an exporter in another process.
#include <semaphore.h>

#include "exporter.h"
#include "support.h"

#define SIZE (4 * MIB)
#define CROWD 32

struct opened {
    struct culvert_mem_ipc_mapping *mapping;
    uint64_t start; // of the allocation
};

static struct culvert_mem_ipc_handle handles[4];

static void start_with_handles(void)
{
    exporter_start();
    record_events();
    use_primary_context();
    for (uint32_t i = 0; i < COUNT_OF(handles); i++)
        handles[i] = exporter_allocate(SIZE, 100 + i);
}

static struct opened open_and_read(const struct culvert_mem_ipc_handle *handle, uint32_t expected)
{
    struct opened opened;
    void *address;
    uint32_t word;
    OK(culvert_mem_ipc_get(handle, &opened.mapping, &address));
    OK(cuMemcpyDtoH(&word, (uintptr_t)address, sizeof word));
    EXPECT(word == expected);
    opened.start = (uintptr_t)address - handle->size / 2;
    return opened;
}

static uint64_t use(unsigned number)
{
    struct opened opened = open_and_read(&handles[number], 100 + number);
    culvert_mem_ipc_put(opened.mapping);
    return opened.start;
}

static struct culvert_mem_stats stats(void)
{
    struct culvert_mem_stats now;
    OK(culvert_mem_ipc_stats(&now));
    return now;
}

static enum culvert_mem_status try_to_open(const struct culvert_mem_ipc_handle *handle)
{
    struct culvert_mem_ipc_mapping *mapping = NULL;
    void *address;
    enum culvert_mem_status status = culvert_mem_ipc_get(handle, &mapping, &address);
    culvert_mem_ipc_put(mapping);
    return status;
}

static uint64_t starts[CROWD];

static void probe_or_use(unsigned number)
{
    use_primary_context();
    if (number % 2)
        EXPECT(culvert_mem_ipc_probe(&handles[0]) == CULVERT_MEM_ACCESS_YES);
    starts[number] = use(0);
}

TEST(threads_open_one_handle_once)
{
    start_with_handles();
    run_on_threads(CROWD, probe_or_use);
    for (unsigned i = 0; i < CROWD; i++)
        EXPECT(starts[i] == starts[0]);
    EXPECT(stats().misses == 1 && stats().entries == 1);
    // The driver counts opens, so one close unmaps it only if there was one open.
    OK(cuIpcCloseMemHandle(starts[0]));
    EXPECT(checked_type(starts[0]) == CULVERT_MEM_HOST);
}

static sem_t open_is_stuck, others_are_done;
static _Thread_local bool gets_stuck;

// Listeners run inside the open.
static void get_stuck(void *user, enum culvert_mem_event event, void *start, size_t size)
{
    if (gets_stuck)
        OK(sem_post(&open_is_stuck) || sem_wait(&others_are_done));
}

static void open_slowly_or_overtake(unsigned number)
{
    use_primary_context();
    gets_stuck = number == 0;
    if (gets_stuck) {
        use(1);
        return;
    }
    OK(sem_wait(&open_is_stuck));
    use(0);
    use(2);
    OK(sem_post(&others_are_done));
}

TEST(threads_overtake_a_slow_open)
{
    start_with_handles();
    use(0);
    OK(sem_init(&open_is_stuck, 0, 0) || sem_init(&others_are_done, 0, 0));
    OK(culvert_mem_subscribe(get_stuck, NULL));
    run_on_threads(2, open_slowly_or_overtake);
    EXPECT(stats().misses == 3 && stats().hits == 1);
}

static void use_at_random(unsigned number)
{
    struct random own_dice = {number};
    use_primary_context();
    for (int round = 0; round < 20; round++)
        use((unsigned)random_below(&own_dice, COUNT_OF(handles)));
}

TEST(threads_evict_each_others_mappings)
{
    start_with_handles();
    culvert_mem_ipc_set_limits(1, 0);
    run_on_threads(6, use_at_random);
    EXPECT(stats().entries == 1 && stats().evictions == stats().misses - 1);
}

TEST(imports_send_events)
{
    start_with_handles();
    uint64_t start = use(0);
    EXPECT_EVENT(CULVERT_MEM_ALLOCATED, start, SIZE);
    CUipcMemHandle raw;
    CUdeviceptr again;
    memcpy(&raw, handles[0].driver_handle, sizeof raw);
    OK(cuIpcOpenMemHandle(&again, raw, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    OK(cuIpcCloseMemHandle(again));
    EXPECT(again == start && !take_event(start).span.size);
    EXPECT(checked_type(start + SIZE - 1) == CULVERT_MEM_DEVICE);
    OK(culvert_mem_ipc_flush(NULL));
    EXPECT_EVENT(CULVERT_MEM_RELEASING, start, SIZE);
    EXPECT(checked_type(start + SIZE - 1) == CULVERT_MEM_HOST);
}

TEST(reused_address_is_noticed)
{
    start_with_handles();
    struct culvert_mem_ipc_handle old = handles[0], reborn;
    use(0);
    for (uint32_t round = 0;; round++) {
        EXPECT(round < 20);
        exporter_free(&old);
        reborn = exporter_allocate(SIZE, round);
        culvert_mem_ipc_put(open_and_read(&reborn, round).mapping);
        if (reborn.base == old.base)
            break;
        old = reborn;
    }
    EXPECT(stats().invalidations >= 1);
    EXPECT(try_to_open(&old) == CULVERT_MEM_STALE_HANDLE);
    EXPECT(try_to_open(&reborn) == CULVERT_MEM_OK && stats().hits == 1);
}

TEST(eviction_spares_held_mappings)
{
    start_with_handles();
    culvert_mem_ipc_set_limits(0, 2 * SIZE);
    struct opened held = open_and_read(&handles[0], 100);
    use(1);
    use(2);
    EXPECT(stats().entries == 2 && stats().evictions == 1 && use(0) == held.start);
    OK(culvert_mem_ipc_flush(&handles[0]));
    EXPECT(stats().entries == 1 && checked_type(held.start) == CULVERT_MEM_DEVICE);
    culvert_mem_ipc_put(held.mapping);
    use(3);
    use(1);
    EXPECT(stats().evictions == 2 && stats().misses == 5);
}

TEST(failed_open_leaves_no_entry)
{
    start_with_handles();
    struct culvert_mem_ipc_handle broken = handles[0];
    memset(broken.driver_handle, 0, sizeof broken.driver_handle);
    EXPECT(culvert_mem_ipc_access(&broken) == CULVERT_MEM_ACCESS_UNKNOWN);
    EXPECT(try_to_open(&broken) == CULVERT_MEM_DRIVER_FAILED && stats().entries == 0);
    EXPECT(strstr(culvert_mem_error(), "cuIpcOpenMemHandle failed with CUDA_ERROR_"));
    OK(culvert_mem_ipc_probe(&handles[0]) != CULVERT_MEM_ACCESS_NO || stats().misses);
    use(0);
    EXPECT(culvert_mem_ipc_access(&handles[1]) == CULVERT_MEM_ACCESS_YES);
    OK(culvert_mem_ipc_flush(&broken));
    EXPECT(culvert_mem_ipc_access(&handles[1]) == CULVERT_MEM_ACCESS_UNKNOWN);

    broken.offset = broken.size;
    EXPECT(try_to_open(&broken) == CULVERT_MEM_INVALID && try_to_open(NULL) == CULVERT_MEM_INVALID);
    EXPECT(culvert_mem_ipc_export(&broken, &broken) == CULVERT_MEM_INVALID);
    OK(cuCtxSetCurrent(NULL));
    EXPECT(try_to_open(&handles[0]) == CULVERT_MEM_DRIVER_FAILED);
    EXPECT(strstr(culvert_mem_error(), "make a context current"));
}

TEST(new_context_opens_again)
{
    start_with_handles();
    use(0);
    OK(cuDevicePrimaryCtxRelease(0));
    use_primary_context(); // the same handle, but a new context
    OK(try_to_open(&handles[0]));
    use(0);
    EXPECT(stats().misses == 2 && stats().entries == 1);
}

TEST(one_context_of_a_device_may_open)
{
    start_with_handles();
    use(0);
    CUcontext other;
    OK(cuCtxCreate(&other, NULL, 0, 0));
    EXPECT(try_to_open(&handles[0]) == CULVERT_MEM_BUSY && stats().entries == 1);
    EXPECT(strstr(culvert_mem_error(), "another context"));
    EXPECT(culvert_mem_ipc_access(&handles[0]) == CULVERT_MEM_ACCESS_UNKNOWN);
    use_primary_context();
    OK(culvert_mem_ipc_flush(&handles[0]));
    OK(cuCtxSetCurrent(other));
    OK(try_to_open(&handles[0]));
    use(0);
}

TEST(own_handle_needs_no_mapping)
{
    use_primary_context();
    struct culvert_mem_ipc_handle handle;
    CUdeviceptr start = allocate(SIZE);
    OK(cuMemsetD32(start, 7, SIZE / 4));
    OK(culvert_mem_ipc_export((void *)(uintptr_t)(start + SIZE / 2), &handle));
    EXPECT(open_and_read(&handle, 7).start == start && stats().entries == 0);
    OK(cuMemFree(start));
    allocate(SIZE);
    EXPECT(try_to_open(&handle) == CULVERT_MEM_STALE_HANDLE);
}
