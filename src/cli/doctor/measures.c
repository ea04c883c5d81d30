#include "cli/doctor/measures.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/numbers.h"

#define SAMPLE_LIMIT 2001
#define SAMPLE_MINIMUM 5
#define MEASURE_BUDGET_NS (150 * NS_PER_MS)
#define MEASURE_LIMIT_NS (2 * NS_PER_S) // over a slow link, fewer samples must do
#define BURST_CALLS 200                 // well short of what fills the driver's queue
#define SUSTAINED_CALLS 10000
#define ALLOCATION_BYTES (4 * MIB)
#define LINK_SMALLEST_COPY (256 * KIB)
#define LINK_LARGEST_COPY (64 * MIB)
#define LINK_GROWTH_LIMIT 16

struct rig {
    struct gpu gpu;
    CUevent event;
    CUdeviceptr device;
    uint8_t *host;
    size_t size;
    uint8_t stamp;
};

static int compare(const void *left, const void *right)
{
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

double median_of(double *values, size_t count)
{
    qsort(values, count, sizeof *values, compare);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

static double seconds_since(int64_t start)
{
    return (double)(clock_ns() - start) / (double)NS_PER_S;
}

// Times bursts of calls. The stream is drained between them, off the clock.
static double time_call(struct rig *rig, bool (*call)(struct rig *rig), unsigned burst)
{
    double samples[SAMPLE_LIMIT];
    size_t count = 0;
    int64_t began = clock_ns();
    do {
        int64_t start = clock_ns();
        for (unsigned i = 0; i < burst; i++)
            if (!call(rig))
                return 0;
        samples[count++] = seconds_since(start) / burst;
        if (!gpu_wait(&rig->gpu))
            return 0;
    } while (count < SAMPLE_LIMIT &&
             clock_ns() - began < (count < SAMPLE_MINIMUM ? MEASURE_LIMIT_NS : MEASURE_BUDGET_NS));
    return median_of(samples, count);
}

static bool launch(struct rig *rig)
{
    return gpu_launch(&rig->gpu);
}

static bool launch_many_and_sync(struct rig *rig)
{
    for (unsigned i = 0; i < SUSTAINED_CALLS; i++)
        if (!gpu_launch(&rig->gpu))
            return false;
    return gpu_wait(&rig->gpu);
}

static bool launch_and_sync(struct rig *rig)
{
    return gpu_launch(&rig->gpu) && gpu_wait(&rig->gpu);
}

static bool read_counter(struct rig *rig)
{
    return gpu_check_counter(&rig->gpu);
}

static bool record_event(struct rig *rig)
{
    return GPU_CALL(&rig->gpu, cuEventRecord, rig->event, rig->gpu.stream);
}

static bool query_pointer(struct rig *rig)
{
    unsigned type = 0;
    return GPU_CALL(&rig->gpu, cuPointerGetAttribute, &type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                    rig->gpu.counter) &&
           (type == CU_MEMORYTYPE_DEVICE ||
            gpu_fail(&rig->gpu, "device memory was reported as type %u", type));
}

static bool allocate_and_free(struct rig *rig)
{
    CUdeviceptr block;
    return GPU_CALL(&rig->gpu, cuMemAlloc_v2, &block, ALLOCATION_BYTES) &&
           GPU_CALL(&rig->gpu, cuMemFree_v2, block);
}

// A copy from pageable memory may return before its end has reached the device.
static bool upload(struct rig *rig)
{
    rig->host[rig->size - 1] = ++rig->stamp;
    return GPU_CALL(&rig->gpu, cuMemcpyHtoD_v2, rig->device, rig->host, rig->size) &&
           GPU_CALL(&rig->gpu, cuStreamSynchronize, NULL);
}

static bool download(struct rig *rig)
{
    rig->host[rig->size - 1] = (uint8_t)~rig->stamp;
    return GPU_CALL(&rig->gpu, cuMemcpyDtoH_v2, rig->host, rig->device, rig->size) &&
           (rig->host[rig->size - 1] == rig->stamp ||
            gpu_fail(&rig->gpu, "the bytes that came back from the GPU are not those sent"));
}

// A link that compresses gains nothing on these bytes.
static void *fill_with_noise(void *memory, size_t size)
{
    uint64_t *words = memory;
    for (size_t i = 0; i < size / sizeof *words; i++)
        words[i] = hash_word(hash_word(0, i), i);
    return memory;
}

static void time_copies(struct rig *rig, void *host, double *up, double *down)
{
    rig->host = fill_with_noise(host, rig->size);
    *up = time_call(rig, upload, 1);
    *down = time_call(rig, download, 1);
}

static void measure_copies(struct rig *rig, double *seconds)
{
    void *pinned;
    if (!GPU_CALL(&rig->gpu, cuMemAlloc_v2, &rig->device, rig->size) ||
        !GPU_CALL(&rig->gpu, cuMemHostAlloc, &pinned, rig->size, 0))
        return;
    time_copies(rig, pinned, &seconds[PINNED_UPLOAD], &seconds[PINNED_DOWNLOAD]);
    void *pageable = malloc(rig->size);
    if (pageable)
        time_copies(rig, pageable, &seconds[PAGEABLE_UPLOAD], &seconds[PAGEABLE_DOWNLOAD]);
    else
        gpu_fail(&rig->gpu, "there is no memory for the copies");
    free(pageable);
}

void measure_all(void *data)
{
    struct measurement *measurement = data;
    double *seconds = measurement->seconds;
    struct rig rig = {.size = measurement->copy_bytes};
    int64_t start = clock_ns();
    if (!gpu_open(&rig.gpu, measurement->library, &measurement->facts) ||
        !gpu_first_kernel(&rig.gpu))
        return;
    seconds[FIRST_KERNEL] = seconds_since(start);
    if (!GPU_CALL(&rig.gpu, cuEventCreate, &rig.event, CU_EVENT_DISABLE_TIMING))
        return;
    seconds[LAUNCH_IN_BURSTS] = time_call(&rig, launch, BURST_CALLS);
    seconds[LAUNCH_SUSTAINED] = time_call(&rig, launch_many_and_sync, 1) / SUSTAINED_CALLS;
    seconds[LAUNCH_AND_SYNC] = time_call(&rig, launch_and_sync, 1);
    seconds[SMALL_DOWNLOAD] = time_call(&rig, read_counter, 1);
    seconds[EVENT_RECORD] = time_call(&rig, record_event, BURST_CALLS);
    seconds[POINTER_QUERY] = time_call(&rig, query_pointer, BURST_CALLS);
    seconds[ALLOCATE_AND_FREE] = time_call(&rig, allocate_and_free, 1);
    measure_copies(&rig, seconds);
}

// Grows the copy until it takes about as long as it may, or is as large. Returns bytes a second.
static double rate_of(struct rig *rig, bool (*copy)(struct rig *rig),
                      const struct link_measurement *link)
{
    for (rig->size = LINK_SMALLEST_COPY;;) {
        int64_t start = clock_ns();
        if (!copy(rig))
            return 0;
        double seconds = seconds_since(start);
        bool long_enough = seconds - link->round_trip_s > link->copy_s / 2;
        if (!long_enough && rig->size == LINK_LARGEST_COPY) // the first touch of the pages is slow
            seconds = time_call(rig, copy, 1);
        // The round trip is no part of the rate, but noise must not leave next to no time.
        double sending =
            seconds > 2 * link->round_trip_s ? seconds - link->round_trip_s : seconds / 2;
        double rate = (double)rig->size / sending;
        if (long_enough || rig->size == LINK_LARGEST_COPY)
            return rate;
        size_t wanted = max_u64((size_t)(rate * link->copy_s), 2 * rig->size);
        rig->size = min_u64(min_u64(wanted, LINK_GROWTH_LIMIT * rig->size), LINK_LARGEST_COPY);
    }
}

// From pinned memory, this returns once the bytes have arrived.
static bool upload_noise(struct rig *rig)
{
    return GPU_CALL(&rig->gpu, cuMemcpyHtoD_v2, rig->device, rig->host, rig->size);
}

static bool download_noise(struct rig *rig)
{
    return GPU_CALL(&rig->gpu, cuMemcpyDtoH_v2, rig->host, rig->device, rig->size);
}

// A link may be faster downwards, so what was uploaded is repeated over the rest of the buffer.
static bool spread_noise(struct rig *rig)
{
    for (size_t filled = rig->size; filled < LINK_LARGEST_COPY; filled *= 2)
        if (!GPU_CALL(&rig->gpu, cuMemcpyDtoD_v2, rig->device + filled, rig->device,
                      min_u64(filled, LINK_LARGEST_COPY - filled)))
            return false;
    return GPU_CALL(&rig->gpu, cuStreamSynchronize, NULL);
}

void measure_link(void *data)
{
    struct link_measurement *link = data;
    struct rig rig = {.size = LINK_SMALLEST_COPY};
    void *pinned;
    if (!gpu_open(&rig.gpu, link->library, &link->facts) || !gpu_first_kernel(&rig.gpu) ||
        !GPU_CALL(&rig.gpu, cuMemAlloc_v2, &rig.device, LINK_LARGEST_COPY) ||
        !GPU_CALL(&rig.gpu, cuMemHostAlloc, &pinned, LINK_LARGEST_COPY, 0))
        return;
    rig.host = fill_with_noise(pinned, LINK_LARGEST_COPY);
    link->round_trip_s = time_call(&rig, read_counter, 1);
    if (!upload_noise(&rig)) // the first large copy also opens connections
        return;
    link->upload_rate = rate_of(&rig, upload_noise, link);
    if (spread_noise(&rig))
        link->download_rate = rate_of(&rig, download_noise, link);
}
