// Does what each line of its input says, answers with a line, and makes no call in between.
#include <cuda.h>
#include <poll.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "check.h"
#include "kernels_ptx.h"

#define PLACES 4 // a word each in plain, pinned, pooled and mapped memory
#define FOLDED_BY_GRAPH 7
#define HOST_GRANULE (2 << 20)

int cudaMalloc(void **address, size_t size);

static CUcontext context;
static CUstream stream;
static CUfunction fold_word;
static CUgraphExec replay;
static CUdeviceptr host_mapping;
static CUdeviceptr places[PLACES];
static CUdeviceptr bulk;
static CUevent event;
static CUmodule extra;
static CUmemGenericAllocationHandle physical;
static unsigned expected;
static sem_t released;

static void fold_all(unsigned value)
{
    for (int i = 0; i < PLACES; i++)
        OK(cuLaunchKernel(fold_word, 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){&places[i], &value},
                          NULL));
}

static void map_memory(CUdeviceptr *address)
{
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .requestedHandleTypes =
                                          CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                      .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    size_t size;
    OK(cuMemGetAllocationGranularity(&size, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    OK(cuMemCreate(&physical, size, &properties, 0));
    OK(cuMemAddressReserve(address, size, 0, 0, 0));
    OK(cuMemMap(*address, size, 0, physical, 0));
    OK(cuMemSetAccess(*address, size, &access, 1));
}

static void set_up(void)
{
    CUmodule module;
    CUgraph graph;
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxSetCurrent(context));
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    OK(cuModuleLoadData(&module, KERNELS_PTX));
    OK(cuModuleGetFunction(&fold_word, module, "fold_word"));
    OK(cuMemAlloc(&places[0], sizeof expected));
    OK(cuMemAllocHost((void **)&places[1], sizeof expected));
    OK(cuMemAllocAsync(&places[2], sizeof expected, stream));
    map_memory(&places[3]);
    for (int i = 0; i < PLACES; i++)
        OK(cuMemsetD32Async(places[i], 0, 1, stream));
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    fold_all(FOLDED_BY_GRAPH);
    OK(cuStreamEndCapture(stream, &graph));
    OK(cuGraphInstantiate(&replay, graph, 0));
    sem_init(&released, 0, 0);
}

static void launch(unsigned value)
{
    fold_all(value);
    OK(cuGraphLaunch(replay, stream));
    expected = (expected * 31 + value) * 31 + FOLDED_BY_GRAPH;
}

static void verify(void)
{
    OK(cuStreamSynchronize(stream));
    for (int i = 0; i < PLACES; i++) {
        unsigned word;
        if (i == 1)
            word = *(unsigned *)places[i];
        else
            OK(cuMemcpyDtoH(&word, places[i], sizeof word));
        OK(word != expected);
    }
}

static void keep_busy(void)
{
    puts("busy");
    for (unsigned step = 1; !poll(&(struct pollfd){.events = POLLIN}, 1, 0); step++) {
        launch(step);
        if (step % 8 == 0)
            verify();
    }
}

static void block(void *unused)
{
    (void)unused;
    sem_wait(&released);
}

// On a stream that is gone by the time anybody looks.
static void block_a_stream(void)
{
    CUstream brief;
    OK(cuStreamCreate(&brief, CU_STREAM_NON_BLOCKING));
    OK(cuLaunchHostFunc(brief, block, NULL));
    OK(cuStreamDestroy(brief));
}

static void find_managed_variable(void)
{
    static const char text[] = ".version 7.0\n.target sm_75\n.address_size 64\n"
                               ".visible .global .attribute(.managed) .u32 managed_total = 50;\n";
    CUdeviceptr variable;
    OK(cuModuleLoadData(&extra, text));
    OK(cuModuleGetGlobal(&variable, NULL, extra, "managed_total"));
}

static void release_everything(void)
{
    OK(cuGraphExecDestroy(replay));
    OK(cuMemFree(places[0]));
    OK(cuMemFreeHost((void *)places[1]));
    OK(cuStreamDestroy(stream));
    OK(cuDevicePrimaryCtxRelease(0));
    expected = 0;
}

static void map_host_memory(void)
{
    CUmemAllocationProp wanted = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                  .location.type = CU_MEM_LOCATION_TYPE_HOST};
    CUmemGenericAllocationHandle handle;
    OK(cuMemCreate(&handle, HOST_GRANULE, &wanted, 0));
    OK(cuMemAddressReserve(&host_mapping, HOST_GRANULE, 0, 0, 0));
    OK(cuMemMap(host_mapping, HOST_GRANULE, 0, handle, 0) || cuMemRelease(handle));
}

static void obey(const char *word, unsigned number)
{
    CUgraph graph;
    CUcontext other;
    void *address;
    int file;
    if (!strcmp(word, "allocate"))
        OK(cuMemAlloc(&bulk, (size_t)number << 20));
    else if (!strcmp(word, "free"))
        OK(cuMemFree(bulk));
    else if (!strcmp(word, "launch"))
        launch(number);
    else if (!strcmp(word, "verify"))
        verify();
    else if (!strcmp(word, "busy"))
        keep_busy();
    else if (!strcmp(word, "runtime"))
        OK(cudaMalloc(&address, 1));
    else if (!strcmp(word, "context"))
        OK(cuCtxCreate(&other, NULL, 0, 0));
    else if (!strcmp(word, "block"))
        block_a_stream();
    else if (!strcmp(word, "unblock"))
        sem_post(&released);
    else if (!strcmp(word, "capture"))
        OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    else if (!strcmp(word, "end-capture"))
        OK(cuStreamEndCapture(stream, &graph));
    else if (!strcmp(word, "export-memory"))
        OK(cuIpcGetMemHandle(&(CUipcMemHandle){0}, bulk));
    else if (!strcmp(word, "export-handle"))
        OK(cuMemExportToShareableHandle(&file, physical, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                        0));
    else if (!strcmp(word, "map-host"))
        map_host_memory();
    else if (!strcmp(word, "unmap-host"))
        OK(cuMemUnmap(host_mapping, HOST_GRANULE));
    else if (!strcmp(word, "export-event"))
        OK(cuEventCreate(&event, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING) ||
           cuIpcGetEventHandle(&(CUipcEventHandle){0}, event));
    else if (!strcmp(word, "destroy-event"))
        OK(cuEventDestroy(event));
    else if (!strcmp(word, "managed"))
        find_managed_variable();
    else if (!strcmp(word, "unload"))
        OK(cuModuleUnload(extra));
    else if (!strcmp(word, "fault"))
        OK(cuLaunchKernel(fold_word, 1, 1, 1, 1, 1, 1, 0, stream,
                          (void *[]){&(CUdeviceptr){8}, &number}, NULL));
    else if (!strcmp(word, "release"))
        release_everything();
    else if (!strcmp(word, "set-up"))
        set_up();
    else
        OK(CUDA_ERROR_NOT_FOUND);
}

int main(void)
{
    setvbuf(stdin, NULL, _IONBF, 0);
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (char line[64]; fgets(line, sizeof line, stdin); puts("done")) {
        char *rest = line;
        const char *word = strsep(&rest, " \n");
        obey(word, rest ? (unsigned)strtoul(rest, NULL, 10) : 0);
    }
    return EXIT_SUCCESS;
}
