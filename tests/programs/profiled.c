// profiled LAUNCHES [early]: profiles itself twice as PyTorch does, and prints a line for each
// record.
#include <cuda.h>
#include <cupti_activity.h>
#include <cupti_driver_cbid.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdbool.h>
#include <time.h>
#include <unistd.h>

#include "check.h"
#include "kernels_ptx.h"

#define BUFFER_BYTES 4096
#define UPLOAD_BYTES (3 << 20)
#define TICKS_PER_NS 3
#define HOLD_US 20000
#define OPERATOR CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM0

static const CUpti_ActivityKind kinds[] = {CUPTI_ACTIVITY_KIND_MEMCPY,
                                           CUPTI_ACTIVITY_KIND_MEMSET,
                                           CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
                                           CUPTI_ACTIVITY_KIND_RUNTIME,
                                           CUPTI_ACTIVITY_KIND_DRIVER,
                                           CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION};

static CUcontext context;
static CUfunction fold, await;
static CUdeviceptr memory;
static CUstream stream;
static CUgraphExec replay;
static volatile unsigned *flag;

static uint64_t ticks(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return TICKS_PER_NS * (now.tv_sec * 1000000000ULL + now.tv_nsec);
}

static void print_span(const char *kind, const char *name, uint32_t correlation, uint64_t start,
                       uint64_t end, uint64_t amount, uint32_t place)
{
    printf("%s %s %u %" PRIu64 " %" PRIu64 " %" PRIu64 " %u\n", kind, name, correlation,
           start / TICKS_PER_NS, end / TICKS_PER_NS, amount, place);
}

static void print(const CUpti_Activity *record)
{
    const CUpti_ActivityKernel4 *kernel = (const void *)record;
    const CUpti_ActivityMemcpy *copy = (const void *)record;
    const CUpti_ActivityMemset *fill = (const void *)record;
    const CUpti_ActivityAPI *call = (const void *)record;
    const CUpti_ActivityExternalCorrelation *link = (const void *)record;
    const char *name;
    if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
        print_span("kernel", kernel->name, kernel->correlationId, kernel->start, kernel->end,
                   kernel->gridX, kernel->streamId);
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
        print_span("copy",
                   copy->srcKind == CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE ? "pageable" : "other",
                   copy->correlationId, copy->start, copy->end, copy->bytes, copy->streamId);
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
        print_span("fill", "-", fill->correlationId, fill->start, fill->end, fill->bytes,
                   fill->streamId);
    } else if (record->kind == CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION) {
        print_span("operator", "-", link->correlationId, 0, 0, link->externalId, 0);
    } else {
        bool is_driver = record->kind == CUPTI_ACTIVITY_KIND_DRIVER;
        OK(cuptiGetCallbackName(is_driver ? CUPTI_CB_DOMAIN_DRIVER_API
                                          : CUPTI_CB_DOMAIN_RUNTIME_API,
                                call->cbid, &name));
        print_span("call", name, call->correlationId, call->start, call->end, 0, call->threadId);
    }
}

static void lend(uint8_t **buffer, size_t *size, size_t *record_limit)
{
    *buffer = malloc(*size = BUFFER_BYTES);
    *record_limit = 0;
}

static void read_buffer(CUcontext unused, uint32_t id, uint8_t *buffer, size_t size, size_t used)
{
    (void)size;
    size_t dropped;
    OK(cuptiActivityGetNumDroppedRecords(unused, id, &dropped));
    OK(dropped != 0);
    for (CUpti_Activity *record = NULL; !cuptiActivityGetNextRecord(buffer, used, &record);)
        print(record);
    free(buffer);
}

static void hear(void *data, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void *details)
{
    (void)data, (void)domain, (void)id;
    const CUpti_CallbackData *call = details;
    const unsigned *grid = (const unsigned *)((const CUfunction *)call->functionParams + 1);
    if (call->callbackSite == CUPTI_API_ENTER)
        *call->correlationData = *grid;
    else
        print_span("callback", call->symbolName, call->correlationId, 0, 0, *call->correlationData,
                   0);
}

static void launch(CUfunction kernel, unsigned grid, CUdeviceptr word, CUstream on)
{
    void *arguments[] = {&word, &(unsigned){1}};
    OK(cuLaunchKernel(kernel, grid, 1, 1, 1, 1, 1, 0, on, arguments, NULL));
}

static void prepare(void)
{
    CUmodule module;
    CUgraph graph;
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxSetCurrent(context));
    OK(cuModuleLoadData(&module, KERNELS_PTX));
    OK(cuModuleGetFunction(&fold, module, "fold_word"));
    OK(cuModuleGetFunction(&await, module, "await_word"));
    OK(cuMemAlloc(&memory, UPLOAD_BYTES));
    OK(cuMemAllocHost((void **)&flag, sizeof *flag));
    OK(cuStreamCreate(&stream, 0));
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    launch(fold, 3, memory, stream);
    launch(fold, 3, memory, stream);
    OK(cuStreamEndCapture(stream, &graph));
    OK(cuGraphInstantiate(&replay, graph, 0));
}

static void *work_on_another_thread(void *unused)
{
    OK(cuCtxSetCurrent(context));
    OK(cuptiActivityPushExternalCorrelationId(OPERATOR, 2));
    launch(fold, 2, memory, stream);
    return unused;
}

// Each kernel's grid is the id of its operator.
static void work(unsigned launches)
{
    static char pageable[UPLOAD_BYTES];
    pthread_t thread;
    OK(cuptiActivityPushExternalCorrelationId(OPERATOR, 1));
    pthread_create(&thread, NULL, work_on_another_thread, NULL);
    pthread_join(thread, NULL);
    OK(cuptiActivityPushExternalCorrelationId(OPERATOR, 3));
    OK(cuGraphLaunch(replay, stream));
    OK(cuptiActivityPopExternalCorrelationId(OPERATOR, NULL));
    for (unsigned i = 0; i < launches; i++)
        launch(fold, 1, memory, NULL);
    OK(cuMemcpyHtoD(memory, pageable, sizeof pageable));
    OK(cuMemsetD8Async(memory, 1, 100, stream));
    OK(cuCtxSynchronize());
    *flag = 0;
    launch(await, 1, (CUdeviceptr)flag, stream);
    usleep(HOLD_US);
    *flag = 1;
    OK(cuCtxSynchronize());
    OK(cuptiActivityPopExternalCorrelationId(OPERATOR, NULL));
}

static void switch_kinds(CUptiResult (*change)(CUpti_ActivityKind))
{
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
        if (change(kinds[i]))
            print_span("refused", "-", 0, 0, 0, kinds[i], 0);
}

int main(int argc, char **argv)
{
    unsigned launches = argc > 1 ? (unsigned)strtoul(argv[1], NULL, 10) : 0;
    CUpti_SubscriberHandle subscriber;
    OK(cuptiSubscribe(&subscriber, hear, NULL));
    OK(cuptiActivityRegisterTimestampCallback(ticks));
    OK(cuptiActivityRegisterCallbacks(lend, read_buffer));
    if (argc > 2)
        switch_kinds(cuptiActivityEnable);
    prepare();
    for (int round = 0; round < 2; round++) {
        if (round || argc <= 2)
            switch_kinds(cuptiActivityEnable);
        OK(cuptiEnableCallback(round, subscriber, CUPTI_CB_DOMAIN_DRIVER_API,
                               CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel));
        work(round ? 1 : launches);
        OK(cuptiEnableDomain(0, subscriber, CUPTI_CB_DOMAIN_DRIVER_API));
        switch_kinds(cuptiActivityDisable);
        launch(fold, 9, memory, stream);
        OK(cuCtxSynchronize());
        OK(cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));
        puts("");
    }
    return EXIT_SUCCESS;
}
