// Times libculvert-mem's caches beside the driver calls that they save, and beside UCX's type cache
// if libucs.so.0 and its CUDA module can be loaded. Prints medians.
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "exporter.h"
#include "os/thread.h"
#include "support.h"

#define ALLOCATION_COUNT 1000
#define BUFFER_COUNT 64 // of those allocations, which a program sends again and again
#define MOST_THREADS 16
#define ROUNDS 7
#define REPEATS 5 // of each comparison of one thread with many
#define ROUND_NS (15 * NS_PER_MS)

static int cpus[MOST_THREADS];
static unsigned cpu_count;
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

// A table lookup of about the same work, on memory of the thread's own. No code scales better than
// this does, which is less than perfectly where threads share a core.
__attribute__((noinline)) static bool look_in_own_table(uint64_t address,
                                                        struct culvert_mem_info *info)
{
    static _Thread_local struct {
        uint64_t address;
        struct culvert_mem_info info;
    } table[1024];
    size_t slot = hash_word(0, address) % COUNT_OF(table);
    if (table[slot].address != address)
        table[slot].address = address;
    *info = table[slot].info;
    __asm__ volatile("" : : "r"(table), "r"(info) : "memory");
    return info->size == 0;
}

static void ask_control(void *const *buffers, size_t count)
{
    struct culvert_mem_info info;
    for (size_t i = 0; i < count; i++)
        EXPECT(look_in_own_table((uintptr_t)buffers[i], &info));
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

static double median(double *samples, size_t count)
{
    qsort(samples, count, sizeof *samples, compare);
    return samples[count / 2];
}

static bool is_first_of_its_core(int cpu)
{
    char path[96], siblings[32] = "";
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
    FILE *file = fopen(path, "re");
    bool known = file && fgets(siblings, sizeof siblings, file);
    if (file)
        fclose(file);
    return !known || strtol(siblings, NULL, 10) == cpu;
}

// One of each core comes first.
static void choose_cpus(void)
{
    cpu_set_t allowed;
    OK(sched_getaffinity(0, sizeof allowed, &allowed));
    unsigned wanted = (unsigned)min_u64(MOST_THREADS, usable_cores()), cores = 0;
    for (int pass = 0; pass < 2; pass++) {
        for (int cpu = 0; cpu < CPU_SETSIZE && cpu_count < wanted; cpu++)
            if (CPU_ISSET(cpu, &allowed) && is_first_of_its_core(cpu) == (pass == 0))
                cpus[cpu_count++] = cpu;
        cores = pass == 0 ? cpu_count : cores;
    }
    printf("%u CPUs on %u cores\n", cpu_count, cores);
}

static void time_one_thread(unsigned number)
{
    cpu_set_t own;
    CPU_ZERO(&own);
    CPU_SET(cpus[number], &own);
    OK(sched_setaffinity(0, sizeof own, &own));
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
    trial.ns[number] = median(samples, ROUNDS);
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
    double alone = measure(batch, device_buffers, BUFFER_COUNT, 1);
    printf("%-8s %6.1f ns; host memory %6.1f; all %d buffers %6.1f; %u threads %7.1f\n", name,
           alone, measure(batch, host_buffers, BUFFER_COUNT, 1), ALLOCATION_COUNT,
           measure(batch, device_buffers, ALLOCATION_COUNT, 1), cpu_count,
           measure(batch, device_buffers, BUFFER_COUNT, cpu_count));
    return alone;
}

// Efficiency is one thread's time for a lookup, over the time that each of many threads takes.
static void report_scaling(void)
{
    static void (*const batches[])(void *const *, size_t) = {ask_cache, ask_control};
    static const char *const names[] = {"culvert", "control"};
    unsigned half = (cpu_count + 1) / 2;
    double at_half[COUNT_OF(batches)][REPEATS], at_all[COUNT_OF(batches)][REPEATS];
    for (int repeat = 0; repeat < REPEATS; repeat++) {
        for (size_t i = 0; i < COUNT_OF(batches); i++) {
            double alone = measure(batches[i], device_buffers, BUFFER_COUNT, 1);
            at_half[i][repeat] = alone / measure(batches[i], device_buffers, BUFFER_COUNT, half);
            at_all[i][repeat] =
                alone / measure(batches[i], device_buffers, BUFFER_COUNT, cpu_count);
        }
    }
    for (size_t i = 0; i < COUNT_OF(batches); i++) {
        double typical = median(at_all[i], REPEATS);
        printf("%s efficiency: %.2f on %u threads; %.2f on %u (from %.2f to %.2f)\n", names[i],
               median(at_half[i], REPEATS), half, typical, cpu_count, at_all[i][0],
               at_all[i][REPEATS - 1]);
    }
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
    return median(samples, ROUNDS);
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
    choose_cpus();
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
    report_scaling();
    printf("type lookup: %.3f of the driver's; registration get and put: %.1f ns\n",
           cached / driver, measure(register_cached, device_buffers, BUFFER_COUNT, 1));
    driver = time_real_open();
    cached = measure(open_cached, NULL, BUFFER_COUNT, 1);
    printf("IPC open: driver %.0f ns; cached get and put %.1f ns, %.5f of it\n", driver, cached,
           cached / driver);
    OK(culvert_mem_rcache_destroy(rcache));
    return 0;
}
