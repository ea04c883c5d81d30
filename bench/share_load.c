// One busy tenant, for bench/shares.py.
//
//   share-load MICROSECONDS NODES WAITS THREADS [PAUSE [WORK]]
//
// Each of THREADS launches kernels of that length for ever, in graphs of NODES unless that is 0.
// If WAITS is 1 it waits for each launch, and then pauses for PAUSE microseconds. A WORK of copy,
// box or fill replaces each kernel with a linear copy, a 2D copy or a synchronous fill of as many
// MiB as it has microseconds. It obeys these lines, until its input ends:
//   warm    launches once, and waits
//   go      starts the threads
//   count   does nothing else
//   edge    waits until another kernel has ended
// It answers each with the number of kernels that have ended, the time, and the 99th percentile of
// the first thread's waits since the last answer, both in nanoseconds.
#include <cuda.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/numbers.h"

#define OK(call) check(call, #call)
#define THREAD_LIMIT 64
#define EDGE_POLL_US 50
#define WAITS_KEPT (1 << 18)

// It counts cycles at a nominal 2 GHz, and leaves out the gaps in which another process ran.
static const char PTX[] =
    ".version 7.0\n"
    ".target sm_75\n"
    ".address_size 64\n"
    ".visible .entry work_and_count(.param .u64 counter, .param .u32 microseconds) {\n"
    "  .reg .pred %p<1>;  .reg .b32 %r<1>;  .reg .b64 %left, %before, %now, %step, %a;\n"
    "  ld.param.u32 %r0, [microseconds];\n"
    "  mul.wide.u32 %left, %r0, 2000;\n"
    "  mov.u64 %before, %clock64;\n"
    "again:\n"
    "  mov.u64 %now, %clock64;\n"
    "  sub.u64 %step, %now, %before;\n"
    "  mov.u64 %before, %now;\n"
    "  min.u64 %step, %step, 1000;\n"
    "  sub.s64 %left, %left, %step;\n"
    "  setp.gt.s64 %p0, %left, 0;\n"
    "  @%p0 bra again;\n"
    "  ld.param.u64 %a, [counter];\n"
    "  ld.volatile.u32 %r0, [%a];\n"
    "  add.u32 %r0, %r0, 1;\n"
    "  st.volatile.u32 [%a], %r0;\n"
    "  ret;\n"
    "}\n";

struct launcher {
    CUstream stream;
    CUgraphExec graph;
    uint32_t *counter;
    CUdeviceptr buffer;
    uint32_t copies;
};

static unsigned microseconds;
static unsigned nodes;
static unsigned waits;
static unsigned threads;
static unsigned pause_us;
static const char *work = "kernel";
static _Atomic int64_t wait_times[WAITS_KEPT];
static _Atomic size_t wait_count;
static CUcontext context;
static CUfunction kernel;
static struct launcher launchers[THREAD_LIMIT];

static void check(CUresult result, const char *call)
{
    if (result) {
        fprintf(stderr, "%s gave %d\n", call, result);
        _exit(EXIT_FAILURE);
    }
}

static void launch_kernel(struct launcher *launcher, unsigned length)
{
    void *arguments[] = {&launcher->counter, &length};
    OK(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, launcher->stream, arguments, NULL));
}

static void launch_copy(struct launcher *launcher)
{
    const size_t size = microseconds * MIB;
    const CUdeviceptr from = launcher->buffer, to = from + size;
    CUstream stream = strcmp(work, "fill") == 0 ? NULL : launcher->stream;
    if (!stream)
        OK(cuMemsetD8(to, 1, size));
    else if (strcmp(work, "box") == 0)
        OK(cuMemcpy2DAsync(&(CUDA_MEMCPY2D){.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                                            .srcDevice = from,
                                            .srcPitch = MIB,
                                            .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                                            .dstDevice = to,
                                            .dstPitch = MIB,
                                            .WidthInBytes = MIB - KIB,
                                            .Height = microseconds},
                           stream));
    else
        OK(cuMemcpyAsync(to, from, size, stream));
    OK(cuStreamWriteValue32(stream, (uintptr_t)launcher->counter, ++launcher->copies, 0));
    if (launcher->copies % 64 == 0) // the simulator's queues have no limit
        OK(cuStreamSynchronize(stream));
}

static void prepare(struct launcher *launcher)
{
    OK(cuStreamCreate(&launcher->stream, CU_STREAM_NON_BLOCKING));
    OK(cuMemAllocHost((void **)&launcher->counter, sizeof *launcher->counter));
    *launcher->counter = 0;
    if (strcmp(work, "kernel") != 0)
        OK(cuMemAlloc(&launcher->buffer, 2 * MIB * microseconds));
    if (!nodes)
        return;
    CUgraph graph;
    OK(cuStreamBeginCapture(launcher->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    for (unsigned i = 0; i < nodes; i++)
        launch_kernel(launcher, microseconds);
    OK(cuStreamEndCapture(launcher->stream, &graph));
    OK(cuGraphInstantiate(&launcher->graph, graph, 0));
}

static void launch(struct launcher *launcher)
{
    if (launcher->buffer)
        launch_copy(launcher);
    else if (nodes)
        OK(cuGraphLaunch(launcher->graph, launcher->stream));
    else
        launch_kernel(launcher, microseconds);
}

static void *keep_launching(void *argument)
{
    struct launcher *launcher = argument;
    OK(cuCtxSetCurrent(context));
    for (;;) {
        int64_t began = clock_ns();
        launch(launcher);
        if (!waits)
            continue;
        OK(cuStreamSynchronize(launcher->stream));
        if (launcher == launchers)
            wait_times[wait_count++ % WAITS_KEPT] = clock_ns() - began;
        if (pause_us)
            usleep(pause_us);
    }
    return NULL;
}

static uint64_t kernels_ended(void)
{
    uint64_t sum = 0;
    for (unsigned i = 0; i < threads; i++)
        sum += __atomic_load_n(launchers[i].counter, __ATOMIC_RELAXED);
    return sum;
}

static int by_value(const void *left, const void *right)
{
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

static int64_t take_99th_percentile(void)
{
    static int64_t sorted[WAITS_KEPT];
    size_t count = min_u64(atomic_exchange(&wait_count, 0), WAITS_KEPT);
    for (size_t i = 0; i < count; i++)
        sorted[i] = wait_times[i];
    qsort(sorted, count, sizeof *sorted, by_value);
    return count ? sorted[count * 99 / 100] : 0;
}

static void obey(const char *line)
{
    if (strcmp(line, "warm\n") == 0) {
        launch(&launchers[0]);
        OK(cuStreamSynchronize(launchers[0].stream));
    } else if (strcmp(line, "go\n") == 0) {
        pthread_t thread;
        for (unsigned i = 0; i < threads; i++)
            if (pthread_create(&thread, NULL, keep_launching, &launchers[i]) != 0)
                check(CUDA_ERROR_OUT_OF_MEMORY, "pthread_create");
    } else if (strcmp(line, "edge\n") == 0) {
        for (uint64_t before = kernels_ended(); kernels_ended() == before;)
            usleep(EDGE_POLL_US);
    }
    printf("%" PRIu64 " %" PRId64, kernels_ended(), clock_ns());
    printf(" %" PRId64 "\n", take_99th_percentile());
    fflush(stdout);
}

int main(int argc, char **argv)
{
    unsigned *numbers[] = {&microseconds, &nodes, &waits, &threads, &pause_us};
    work = argc == 7 ? argv[6] : work;
    for (int i = 0; argc <= 7 && i < 5 && i + 1 < argc; i++)
        *numbers[i] = (unsigned)strtoul(argv[i + 1], NULL, 10);
    if (!threads || threads > THREAD_LIMIT) {
        fprintf(
            stderr,
            "usage: share-load MICROSECONDS NODES WAITS THREADS (from 1 to %d) [PAUSE [WORK]]\n",
            THREAD_LIMIT);
        return EXIT_FAILURE;
    }
    CUmodule module;
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxSetCurrent(context));
    OK(cuModuleLoadData(&module, PTX));
    OK(cuModuleGetFunction(&kernel, module, "work_and_count"));
    for (unsigned i = 0; i < threads; i++)
        prepare(&launchers[i]);
    for (char line[16]; fgets(line, sizeof line, stdin);)
        obey(line);
    _exit(EXIT_SUCCESS);
}
