// Times libculvert-mem's caches beside the driver calls that they save, and beside UCX's type cache
// if libucs.so.0 and its CUDA module can be loaded. Prints medians.
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/cores.h"
#include "exporter.h"
#include "support.h"

#define ALLOCATION_COUNT 1000
#define BUFFER_COUNT 64 // of those allocations, which a program sends again and again
#define MOST_THREADS 16
#define ROUNDS 7
#define ROUND_NS (20 * NS_PER_MS)

static CUcontext context;
static void *device_buffers[ALLOCATION_COUNT];
static void *host_buffers[BUFFER_COUNT];
static struct culvert_mem_ipc_handle handle;
static struct culvert_mem_rcache *rcache;
static int (*ucx_lookup)(const void *address, size_t size, void *info);

// What is being timed: a batch of operations, one for each buffer.
static struct {
    void (*batch)(void *const *buffers, size_t count);
    void *const *buffers;
    size_t count;
    double ns[MOST_THREADS];
    pthread_barrier_t start;
} trial;

void test_fail(const char *file, int line, const char *what)
{
    fprintf(stderr, "%s:%d: expected %s\n", file, line, what);
    _exit(1);
}

static void ask_cache(void *const *buffers, size_t count)
{
    struct culvert_mem_info info;
    for (size_t i = 0; i < count; i++)
        EXPECT(!culvert_mem_query(buffers[i], &info));
}

// The cheapest query that tells host from device memory.
static void ask_driver(void *const *buffers, size_t count)
{
    unsigned type;
    CUpointer_attribute which = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    for (size_t i = 0; i < count; i++)
        EXPECT(!cuPointerGetAttributes(1, &which, (void *[]){&type}, (uintptr_t)buffers[i]));
}

static void ask_ucx(void *const *buffers, size_t count)
{
    uint64_t info[16];
    for (size_t i = 0; i < count; i++)
        ucx_lookup(buffers[i], 1, info);
}

static void open_cached(void *const *buffers, size_t count)
{
    struct culvert_mem_ipc_mapping *mapping;
    void *address;
    while (count--) {
        EXPECT(!culvert_mem_ipc_get(&handle, &mapping, &address));
        culvert_mem_ipc_put(mapping);
    }
}

static void register_cached(void *const *buffers, size_t count)
{
    const struct culvert_mem_region *region;
    for (size_t i = 0; i < count; i++) {
        EXPECT(!culvert_mem_rcache_get(rcache, buffers[i], 64, &region));
        culvert_mem_rcache_put(region);
    }
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double samples[ROUNDS])
{
    qsort(samples, ROUNDS, sizeof *samples, compare);
    return samples[ROUNDS / 2];
}

static void time_one_thread(unsigned number)
{
    OK(cuCtxSetCurrent(context));
    trial.batch(trial.buffers, trial.count);
    double samples[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        pthread_barrier_wait(&trial.start);
        int64_t start = clock_ns(), now;
        size_t done = 0;
        do
            for (size_t until = done + 1000; done < until; done += trial.count)
                trial.batch(trial.buffers, trial.count);
        while ((now = clock_ns()) - start < ROUND_NS);
        samples[round] = (double)(now - start) / (double)done;
    }
    trial.ns[number] = median(samples);
}

// Nanoseconds an operation, on each of the threads.
static double measure(void (*batch)(void *const *, size_t), void *const *buffers, size_t count,
                      unsigned threads)
{
    trial.batch = batch;
    trial.buffers = buffers;
    trial.count = count;
    OK(pthread_barrier_init(&trial.start, NULL, threads));
    run_on_threads(threads, time_one_thread);
    pthread_barrier_destroy(&trial.start);
    double rate = 0;
    for (unsigned i = 0; i < threads; i++)
        rate += 1 / trial.ns[i];
    return threads / rate;
}

static double report_lookups(const char *name, void (*batch)(void *const *, size_t))
{
    unsigned threads = (unsigned)smaller(MOST_THREADS, usable_cores());
    double alone = measure(batch, device_buffers, BUFFER_COUNT, 1);
    double crowded = measure(batch, device_buffers, BUFFER_COUNT, threads);
    printf("%-8s %6.1f ns; host memory %6.1f; all %d buffers %6.1f; %u threads %7.1f, "
           "efficiency %.2f\n",
           name, alone, measure(batch, host_buffers, BUFFER_COUNT, 1), ALLOCATION_COUNT,
           measure(batch, device_buffers, ALLOCATION_COUNT, 1), threads, crowded, alone / crowded);
    return alone;
}

static void allocate_buffers(void)
{
    context = use_primary_context();
    for (size_t i = 0; i < ALLOCATION_COUNT; i++)
        device_buffers[i] = (void *)(uintptr_t)allocate(PAGE_BYTES << i % 10);
    for (size_t i = 0; i < BUFFER_COUNT; i++)
        host_buffers[i] = malloc(PAGE_BYTES << i % 10);
}

// Its hooks patch the driver too, so it gets a process of its own.
static void report_ucx(void)
{
    uint64_t info[16];
    void *library = dlopen("libucs.so.0", RTLD_NOW | RTLD_GLOBAL);
    ucx_lookup = library ? dlsym(library, "ucs_memtype_cache_lookup") : NULL;
    if (ucx_lookup)
        ucx_lookup(info, 1, info); // the first lookup makes the cache
    if (ucx_lookup)
        allocate_buffers();
    if (ucx_lookup && ucx_lookup(device_buffers[0], 1, info) == 0)
        report_lookups("UCX", ask_ucx);
    else
        printf("UCX      not measured: %s\n", library ? "its cache is off" : dlerror());
}

static double time_real_open(void)
{
    double samples[ROUNDS];
    CUipcMemHandle raw;
    memcpy(&raw, handle.driver_handle, sizeof raw);
    for (int round = 0; round < ROUNDS; round++) {
        CUdeviceptr address;
        int64_t start = clock_ns();
        OK(cuIpcOpenMemHandle(&address, raw, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
        samples[round] = (double)(clock_ns() - start);
        OK(cuIpcCloseMemHandle(address));
    }
    return median(samples);
}

static int accept_region(void *user, struct culvert_mem_region *region)
{
    return 0;
}

static void forget_region(void *user, const struct culvert_mem_region *region)
{
}

int main(void)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (fork() == 0) {
        report_ucx();
        _exit(0);
    }
    wait(NULL);
    exporter_start();
    OK(culvert_mem_rcache_create(
        &(struct culvert_mem_rcache_config){.register_region = accept_region,
                                            .deregister_region = forget_region},
        &rcache));
    EXPECT(culvert_mem_hooks_in_use());
    allocate_buffers();
    handle = exporter_allocate(4 * MIB, 0);
    double driver = report_lookups("driver", ask_driver);
    double cached = report_lookups("culvert", ask_cache);
    printf("type lookup: %.3f of the driver's; registration get and put: %.1f ns\n",
           cached / driver, measure(register_cached, device_buffers, BUFFER_COUNT, 1));
    driver = time_real_open();
    cached = measure(open_cached, NULL, BUFFER_COUNT, 1);
    printf("IPC open: driver %.0f ns; cached get and put %.1f ns, %.5f of it\n", driver, cached,
           cached / driver);
    OK(culvert_mem_rcache_destroy(rcache));
    return 0;
}
