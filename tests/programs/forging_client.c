// `forging-client CASE` sends well-formed requests with forged handles and addresses. A confined
// worker must refuse each, and serve the honest request beside it.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "../random.h"
#include "kernels_ptx.h"
#include "os/shared_file.h"
#include "protocol/arguments.h"
#include "protocol/layout.h"
#include "protocol/shapes.h"
#include "raw_client.h"

#define FORGED 0x1234560
#define EXPECT(result, call) expect(CUDA_##result, call, __LINE__)
#define OK(call) EXPECT(SUCCESS, call)
#define ROOM(size) (size) // an output's length is all that crosses
#define WORDS(...) (const uint64_t[]){__VA_ARGS__}, COUNT_OF(((const uint64_t[]){__VA_ARGS__}))
#define BEGIN(call, ...) begin(CALL_##call, WORDS(__VA_ARGS__))
#define ASK(call, ...) (BEGIN(call, __VA_ARGS__), raw_send())
#define MAKE(call, ...) (OK(ASK(call, __VA_ARGS__)), output())

static uint64_t context;
static uint64_t device_memory; // one page
static struct random dice;

static void expect(CUresult wanted, CUresult got, int line)
{
    if (got != wanted) {
        fprintf(stderr, "line %d gave %d, not %d\n", line, got, wanted);
        exit(1);
    }
}

static void begin(unsigned call, const uint64_t *words, size_t count)
{
    raw_begin(call, (CUcontext)context);
    put_value(&raw_request, words, count * sizeof *words);
}

static CUresult end_with(const void *blob, size_t size)
{
    put_blob(&raw_request, blob, size);
    return raw_send();
}

static uint64_t output(void)
{
    uint64_t word = 0;
    take_output(&raw_reply, &word, sizeof word);
    return word;
}

static CUresult map_host(uint64_t *address, size_t size)
{
    static int file;
    if (!file)
        file = shared_file_create("host", MIB);
    CUresult result = ASK(cvMapHost, raw_send_file(file), 0, *address ? *address : 127 * TIB, size,
                          *address ? PLACE_AT_HOME : PLACE_AT_ALIAS, ROOM(8));
    *address = *address ? *address : output();
    return result;
}

static CUresult copy(struct linear_copy linear, uint64_t stream)
{
    raw_begin(CALL_cvCopy, (CUcontext)context);
    put_value(&raw_request, &linear, sizeof linear);
    put_value(&raw_request, (uint64_t[]){stream, BLOB_ABSENT, BLOB_ABSENT}, 3 * sizeof stream);
    return raw_send();
}

static CUresult upload(uint64_t from, uint64_t size)
{
    return copy((struct linear_copy){COPY_HOST_TO_DEVICE, .to = device_memory, from, size}, 0);
}

static CUresult copy_box(CUDA_MEMCPY3D_PEER box)
{
    raw_begin(CALL_cvCopyBox, (CUcontext)context);
    put_value(&raw_request, &(struct box_copy){COPY_3D, false, box}, sizeof(struct box_copy));
    put_value(&raw_request, (uint64_t[]){0, 0, BLOB_ABSENT, BLOB_ABSENT}, 4 * sizeof(uint64_t));
    return raw_send();
}

static uint64_t load_module(void)
{
    int file = shared_file_create("image", sizeof KERNELS_PTX);
    memcpy(shared_file_map(file, 0, sizeof KERNELS_PTX), KERNELS_PTX, sizeof KERNELS_PTX);
    return MAKE(cvLoadModule, 1ULL << 32, 0, ROOM(8), sizeof(struct image_part),
                raw_send_file(file), 0, sizeof KERNELS_PTX, BLOB_ABSENT, BLOB_ABSENT);
}

static uint64_t function_of(uint64_t module)
{
    BEGIN(cuModuleGetFunction, module, ROOM(8));
    put_string(&raw_request, "fold_word");
    OK(raw_send());
    return output();
}

// The function has two parameters, of eight and four bytes.
static CUresult launch(uint64_t function, uint64_t event, size_t parameters, uint32_t last_size)
{
    CUlaunchAttribute attribute = {CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT,
                                   .value.launchCompletionEvent.event = (CUevent)event};
    CUlaunchConfig config = {1, 1, 1, 1, 1, 1, .numAttrs = event != 0};
    struct parameter_place places[] = {{0, 8}, {8, last_size}};
    BEGIN(cuLaunchKernelEx, function);
    put_blob(&raw_request, &config, sizeof config);
    put_blob(&raw_request, &attribute, config.numAttrs * sizeof attribute);
    put_arguments(&raw_request, places, parameters, (void *[]){&device_memory, &context}, NULL);
    return raw_send();
}

static CUresult add_node(uint64_t graph, CUgraphNodeParams node)
{
    BEGIN(cuGraphAddNode, graph, 0, ROOM(8), BLOB_ABSENT);
    return end_with(&node, sizeof node);
}

// The simulator lacks several of these calls, and would say so if they reached it.
static void forged_handles(void)
{
    uint64_t event = MAKE(cuEventCreate, 0, ROOM(8));
    uint64_t graph = MAKE(cuGraphCreate, 0, ROOM(8));
    OK(ASK(cuEventRecord, event, (uintptr_t)CU_STREAM_PER_THREAD));
    EXPECT(ERROR_INVALID_HANDLE, ASK(cuEventRecord, event, event));
    EXPECT(ERROR_INVALID_HANDLE, ASK(cuArrayDestroy, event));
    EXPECT(ERROR_INVALID_CONTEXT, ASK(cuGreenCtxDestroy, FORGED));
    EXPECT(ERROR_INVALID_VALUE, ASK(cuTexObjectDestroy, 1));
    EXPECT(ERROR_INVALID_VALUE, ASK(cuUserObjectRetain, FORGED, 1));
    EXPECT(ERROR_INVALID_VALUE, ASK(cuGraphAddDependencies, graph, 2, 16, 0, 0, 16, 0, FORGED));
    EXPECT(ERROR_INVALID_HANDLE,
           copy((struct linear_copy){COPY_HOST_TO_ARRAY, .to_owner = FORGED}, 0));
    EXPECT(ERROR_INVALID_HANDLE, copy_box((CUDA_MEMCPY3D_PEER){.dstMemoryType = CU_MEMORYTYPE_ARRAY,
                                                               .dstArray = (CUarray)FORGED}));
    EXPECT(ERROR_INVALID_HANDLE,
           add_node(graph, (CUgraphNodeParams){CU_GRAPH_NODE_TYPE_WAIT_EVENT,
                                               .eventWait.event = (CUevent)graph}));
    EXPECT(ERROR_INVALID_CONTEXT,
           add_node(graph, (CUgraphNodeParams){CU_GRAPH_NODE_TYPE_MEMSET,
                                               .memset.ctx = (CUcontext)FORGED}));
    BEGIN(cuSurfObjectCreate, ROOM(8));
    CUDA_RESOURCE_DESC array = {CU_RESOURCE_TYPE_ARRAY, .res.array.hArray = (CUarray)FORGED};
    EXPECT(ERROR_INVALID_HANDLE, end_with(&array, sizeof array));
    BEGIN(cuDevResourceGenerateDesc, 1, ROOM(8));
    EXPECT(ERROR_INVALID_VALUE,
           end_with(&(CUdevResource){.type = CU_DEV_RESOURCE_TYPE_SM}, sizeof(CUdevResource)));

    // What the driver leaves in an output does not count as given out.
    OK(ASK(cuGraphGetNodes, graph, 8, 1, 8, FORGED));
    EXPECT(ERROR_INVALID_VALUE, ASK(cuGraphDestroyNode, FORGED));
    context = graph;
    EXPECT(ERROR_INVALID_CONTEXT, ASK(cuEventQuery, event));
}

static void retired_handles(void)
{
    uint64_t graph = MAKE(cuGraphCreate, 0, ROOM(8));
    uint64_t node = MAKE(cuGraphAddEmptyNode, graph, 0, ROOM(8), BLOB_ABSENT);
    EXPECT(ERROR_NOT_SUPPORTED, ASK(cuGraphKernelNodeCopyAttributes, node, node));
    OK(ASK(cuGraphDestroy, graph));
    EXPECT(ERROR_INVALID_VALUE, ASK(cuGraphKernelNodeCopyAttributes, node, node));

    uint64_t primary = context;
    uint64_t kept = function_of(load_module());
    context = MAKE(cuCtxCreate_v2, 0, 0, ROOM(8));
    uint64_t own = context;
    uint64_t function = function_of(load_module());
    context = primary;
    EXPECT(ERROR_NOT_SUPPORTED, ASK(cuParamSetSize, function, 0));
    OK(ASK(cuCtxDestroy_v2, own));
    EXPECT(ERROR_INVALID_HANDLE, ASK(cuParamSetSize, function, 0));
    EXPECT(ERROR_NOT_SUPPORTED, ASK(cuParamSetSize, kept, 0));

    OK(ASK(cuDevicePrimaryCtxReset_v2, 0));
    EXPECT(ERROR_INVALID_HANDLE, ASK(cuParamSetSize, kept, 0));
    EXPECT(ERROR_NOT_SUPPORTED, ASK(cuCtxWaitEvent, primary, 0));
}

// The simulator gives a destroyed stream's address to the next, as the driver does.
static void churn(void)
{
    struct {
        uint64_t handle;
        bool live;
    } streams[64] = {{0}};
    for (int step = 0; step < 3000; step++) {
        size_t i = random_below(&dice, COUNT_OF(streams));
        if (streams[i].live)
            OK(ASK(cuStreamDestroy_v2, streams[i].handle));
        else
            streams[i].handle = MAKE(cuStreamCreate, 0, ROOM(8));
        streams[i].live = !streams[i].live;
        uint64_t asked = streams[random_below(&dice, COUNT_OF(streams))].handle;
        bool live = !asked;
        for (i = 0; i < COUNT_OF(streams); i++)
            live |= streams[i].live && streams[i].handle == asked;
        expect(live ? CUDA_ERROR_NOT_SUPPORTED : CUDA_ERROR_INVALID_HANDLE,
               ASK(cuStreamCopyAttributes, asked, 0), __LINE__);
    }
}

static void launches(void)
{
    uint64_t function = function_of(load_module());
    OK(launch(function, 0, 2, 4));
    EXPECT(ERROR_INVALID_VALUE, launch(function, 0, 1, 4));
    EXPECT(ERROR_INVALID_VALUE, launch(function, 0, 2, 3));
    EXPECT(ERROR_INVALID_HANDLE, launch(function, FORGED, 2, 4));
    EXPECT(ERROR_INVALID_HANDLE, launch(FORGED, 0, 2, 4));
    OK(launch(function, 0, 2, 4));
}

// A handle of the simulator is an address in the worker's heap.
static void forged_addresses(void)
{
    uint64_t heap = context;
    uint64_t host = 0;
    OK(map_host(&host, PAGE_BYTES));
    OK(upload(host, PAGE_BYTES));
    EXPECT(ERROR_INVALID_VALUE, upload(host + 1, PAGE_BYTES));
    EXPECT(ERROR_INVALID_VALUE, upload(heap, 8));
    EXPECT(ERROR_INVALID_VALUE, upload(host, UINT64_MAX));
    OK(copy((struct linear_copy){COPY_ANY, .to = host, device_memory, 8}, 0));
    EXPECT(ERROR_INVALID_VALUE, copy((struct linear_copy){COPY_ANY, .to = heap, host, 8}, 0));
    EXPECT(ERROR_INVALID_VALUE, ASK(cuMemHostRegister_v2, heap, 8, 0));
    EXPECT(ERROR_INVALID_VALUE,
           ASK(cuMemcpyBatchAsync_v2, 1, 0, 0, 8, host, 8, heap, 8, 8, BLOB_ABSENT, BLOB_ABSENT));
    uint64_t heap_page = round_down(heap, PAGE_BYTES);
    EXPECT(ERROR_INVALID_VALUE, ASK(cvUnmapHost, heap_page, 0, PAGE_BYTES));
    EXPECT(ERROR_INVALID_VALUE, ASK(cvUnmapHost, 0, heap_page, PAGE_BYTES));
    OK(ASK(cuMemHostRegister_v2, host, PAGE_BYTES, 0));
    EXPECT(ERROR_INVALID_VALUE, ASK(cvExposeHost, host, heap_page));
    OK(ASK(cuMemHostUnregister, host));
    EXPECT(ERROR_ALREADY_MAPPED, map_host(&heap_page, PAGE_BYTES));

    CUDA_MEMCPY3D_PEER box = {.srcMemoryType = CU_MEMORYTYPE_HOST,
                              .srcHost = (void *)host,
                              .srcPitch = PAGE_BYTES - 8,
                              .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                              .dstDevice = device_memory,
                              .dstPitch = 8,
                              .WidthInBytes = 8,
                              .Height = 2,
                              .Depth = 1};
    OK(copy_box(box));
    box.srcPitch++;
    EXPECT(ERROR_INVALID_VALUE, copy_box(box));
    box.srcPitch = 8;
    box.srcY = (heap - host) / 8;
    EXPECT(ERROR_INVALID_VALUE, copy_box(box));
    uint64_t graph = MAKE(cuGraphCreate, 0, ROOM(8));
    EXPECT(ERROR_INVALID_VALUE,
           add_node(graph, (CUgraphNodeParams){CU_GRAPH_NODE_TYPE_MEMCPY,
                                               .memcpy.copyParams = {COPY_3D_FIELDS(&box)}}));

    // A graph would outlive the request that holds the bytes.
    uint64_t stream = MAKE(cuStreamCreate, CU_STREAM_NON_BLOCKING, ROOM(8));
    OK(ASK(cuStreamBeginCapture_v2, stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    EXPECT(ERROR_INVALID_VALUE, ASK(cvCopy, COPY_DEVICE_TO_HOST | 1ULL << 32, 0, device_memory, 8,
                                    0, 0, stream, BLOB_ABSENT, ROOM(8)));
}

// Maps and unmaps runs of pages at random, and compares what copies may reach with a model.
static void mappings(void)
{
    bool mapped[32] = {false};
    uint64_t base = 0;
    OK(map_host(&base, COUNT_OF(mapped) * PAGE_BYTES));
    OK(ASK(cvUnmapHost, base, 0, COUNT_OF(mapped) * PAGE_BYTES));
    uint64_t wide = MAKE(cuMemAlloc_v2, MIB, ROOM(8));
    for (int step = 0; step < 2000; step++) {
        size_t count = 1 + random_below(&dice, 4);
        size_t first = random_below(&dice, COUNT_OF(mapped) - count + 1);
        size_t held = 0;
        for (size_t i = first; i < first + count; i++)
            held += mapped[i];
        struct span run = {base + first * PAGE_BYTES, count * PAGE_BYTES};
        CUresult if_whole = held == count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
        expect(if_whole, copy((struct linear_copy){COPY_ANY, .to = wide, run.start, run.size}, 0),
               __LINE__);
        bool maps = random_below(&dice, 2);
        CUresult result =
            maps ? map_host(&run.start, run.size) : ASK(cvUnmapHost, run.start, 0, run.size);
        expect(!maps  ? if_whole
               : held ? CUDA_ERROR_ALREADY_MAPPED
                      : CUDA_SUCCESS,
               result, __LINE__);
        if (!result)
            memset(mapped + first, maps, count);
    }
}

// Prints a memory handle and an event handle as words, after `count` others; then waits.
static void export_handles(uint64_t count)
{
    uint64_t words[2][CU_IPC_HANDLE_SIZE / sizeof(uint64_t)];
    uint64_t event = MAKE(cuEventCreate, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING, ROOM(8));
    OK(ASK(cuIpcGetMemHandle, device_memory, ROOM(CU_IPC_HANDLE_SIZE)));
    take_output(&raw_reply, words[0], sizeof words[0]);
    OK(ASK(cuIpcGetEventHandle, event, ROOM(CU_IPC_HANDLE_SIZE)));
    take_output(&raw_reply, words[1], sizeof words[1]);
    while (count--) {
        uint64_t more = MAKE(cuMemAlloc_v2, 1, ROOM(8));
        OK(ASK(cuIpcGetMemHandle, more, ROOM(CU_IPC_HANDLE_SIZE)));
    }
    for (size_t i = 0; i < 2 * COUNT_OF(words[0]); i++)
        printf("%" PRIu64 " ", words[i / COUNT_OF(words[0])][i % COUNT_OF(words[0])]);
    puts("");
    fflush(stdout);
    getchar();
}

static void open_handles(char **text)
{
    for (int is_event = 0; is_event < 2; is_event++) {
        raw_begin(is_event ? CALL_cuIpcOpenEventHandle : CALL_cuIpcOpenMemHandle_v2,
                  (CUcontext)context);
        for (size_t i = 0; i < CU_IPC_HANDLE_SIZE / sizeof(uint64_t); i++)
            put_word(&raw_request, strtoull(*text++, NULL, 10));
        if (!is_event)
            put_word(&raw_request, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
        put_word(&raw_request, ROOM(8));
        printf("%d\n", raw_send());
    }
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {{"forged_handles", forged_handles},
                 {"retired_handles", retired_handles},
                 {"churn", churn},
                 {"launches", launches},
                 {"forged_addresses", forged_addresses},
                 {"mappings", mappings}};
    if (argc < 3)
        raw_fail("give a case and a number", 0);
    uint64_t number = strtoull(argv[2], NULL, 10);
    dice = (struct random){number};
    raw_connect();
    OK(ASK(cuInit, 0));
    context = MAKE(cuDevicePrimaryCtxRetain, 0, ROOM(8));
    device_memory = MAKE(cuMemAlloc_v2, PAGE_BYTES, ROOM(8));
    size_t i = 0;
    while (i < COUNT_OF(cases) && strcmp(argv[1], cases[i].name) != 0)
        i++;
    if (i < COUNT_OF(cases))
        cases[i].run();
    else if (strcmp(argv[1], "export") == 0)
        export_handles(number);
    else if (strcmp(argv[1], "open") == 0 && argc == 2 + 2 * CU_IPC_HANDLE_SIZE / sizeof(uint64_t))
        open_handles(argv + 2);
    else
        raw_fail("no such case", 0);
    context = 0;
    OK(ASK(cuInit, 0));
}
