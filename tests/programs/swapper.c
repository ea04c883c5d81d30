// Holds device memory by every route, changes it and checks every byte. It does what each line of
// its input says, answers with a line, and makes no call in between.
#include <cuda.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "check.h"
#include "kernels_ptx.h"

#define MIB ((size_t)1 << 20)
#define PART_WORDS (MIB / sizeof(uint32_t))
#define BUFFER_LIMIT 64
#define BLOCK_THREADS 256
#define ADDED_BY_GRAPH 3

enum route {
    PLAIN,
    PITCHED,
    POOL,
    OWN_POOL,
    MAPPED,
    SHAREABLE,
    UNMAPPED, // between checks
    IMPORTED,
    ROUTES
};

static const char *const route_names[ROUTES] = {"plain",  "pitched",   "pool",     "own-pool",
                                                "mapped", "shareable", "unmapped", "imported"};

// Word i holds a mix of the seed and i, plus what has been added to its MiB.
static struct buffer {
    enum route route;
    CUdeviceptr start;
    size_t parts;
    uint32_t seed;
    uint32_t *added;
    CUmemGenericAllocationHandle memory;
    CUgraphExec graph; // adds to its first MiB
} buffers[BUFFER_LIMIT];

static size_t buffer_count;
static CUstream stream;
static CUevent event;
static CUfunction add_to_each;
static uint32_t words[PART_WORDS];
static char answer[2 * CU_IPC_HANDLE_SIZE + 1];

static const CUmemLocation here = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = 0};

static void set_up(void)
{
    CUcontext context;
    CUmodule module;
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxSetCurrent(context));
    OK(cuStreamCreate(&stream, CU_STREAM_DEFAULT));
    OK(cuEventCreate(&event, CU_EVENT_DEFAULT));
    OK(cuModuleLoadData(&module, KERNELS_PTX));
    OK(cuModuleGetFunction(&add_to_each, module, "add_to_each"));
}

static uint32_t word_of(const struct buffer *buffer, size_t part, size_t i)
{
    return buffer->seed + (uint32_t)(part * PART_WORDS + i) * 2654435761U + buffer->added[part];
}

static void map(const struct buffer *buffer)
{
    CUmemAccessDesc access = {here, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    OK(cuMemMap(buffer->start, buffer->parts * MIB, 0, buffer->memory, 0));
    OK(cuMemSetAccess(buffer->start, buffer->parts * MIB, &access, 1));
}

static void show(const struct buffer *buffer)
{
    if (buffer->route == UNMAPPED)
        map(buffer);
}

static void hide(const struct buffer *buffer)
{
    if (buffer->route == UNMAPPED)
        OK(cuStreamSynchronize(stream) || cuMemUnmap(buffer->start, buffer->parts * MIB));
}

static void add(CUdeviceptr start, unsigned count, unsigned amount)
{
    OK(cuLaunchKernel(add_to_each, (count + BLOCK_THREADS - 1) / BLOCK_THREADS, 1, 1, BLOCK_THREADS,
                      1, 1, 0, stream, (void *[]){&start, &count, &amount}, NULL));
}

static CUresult take(struct buffer *buffer)
{
    size_t size = buffer->parts * MIB, pitch;
    CUmemoryPool pool;
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = here};
    CUresult result;
    switch (buffer->route) {
    case PLAIN:
        return cuMemAlloc(&buffer->start, size);
    case PITCHED:
        result = cuMemAllocPitch(&buffer->start, &pitch, 1000, size / 1024, 4);
        OK(!result && pitch != 1024);
        return result;
    case POOL:
        return cuMemAllocAsync(&buffer->start, size, stream);
    case OWN_POOL:
        OK(cuMemPoolCreate(&pool,
                           &(CUmemPoolProps){CU_MEM_ALLOCATION_TYPE_PINNED, .location = here}));
        return cuMemAllocFromPoolAsync(&buffer->start, size, pool, stream);
    default:
        if (buffer->route == SHAREABLE)
            properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        if ((result = cuMemCreate(&buffer->memory, size, &properties, 0)))
            return result;
        OK(cuMemAddressReserve(&buffer->start, size, 0, 0, 0));
        map(buffer);
        return CUDA_SUCCESS;
    }
}

static struct buffer *new_buffer(enum route route, size_t parts, uint32_t seed)
{
    OK(buffer_count == BUFFER_LIMIT || !parts);
    buffers[buffer_count] =
        (struct buffer){route, 0, parts, seed, .added = calloc(parts, sizeof(uint32_t))};
    return &buffers[buffer_count];
}

static void allocate(enum route route, size_t parts, uint32_t seed)
{
    struct buffer *buffer = new_buffer(route, parts, seed);
    CUgraph graph;
    CUresult result = take(buffer);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) {
        free(buffer->added);
        strcpy(answer, "full");
        return;
    }
    OK(result);
    buffer_count++;
    for (size_t part = 0; part < parts; part++) {
        for (size_t i = 0; i < PART_WORDS; i++)
            words[i] = word_of(buffer, part, i);
        OK(cuMemcpyHtoD(buffer->start + part * MIB, words, MIB));
    }
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    add(buffer->start, PART_WORDS, ADDED_BY_GRAPH);
    OK(cuStreamEndCapture(stream, &graph));
    OK(cuGraphInstantiate(&buffer->graph, graph, 0));
    OK(cuGraphDestroy(graph));
    OK(cuCtxSynchronize());
    hide(buffer);
}

static void free_last(void)
{
    struct buffer *buffer = &buffers[--buffer_count];
    if (buffer->graph)
        OK(cuGraphExecDestroy(buffer->graph));
    if (buffer->route == IMPORTED)
        OK(cuIpcCloseMemHandle(buffer->start));
    else if (buffer->route <= PITCHED)
        OK(cuMemFree(buffer->start));
    else if (buffer->route <= OWN_POOL)
        OK(cuMemFreeAsync(buffer->start, stream) || cuStreamSynchronize(stream));
    else
        OK(cuStreamSynchronize(stream) ||
           (buffer->route != UNMAPPED && cuMemUnmap(buffer->start, buffer->parts * MIB)) ||
           cuMemRelease(buffer->memory) || cuMemAddressFree(buffer->start, buffer->parts * MIB));
    free(buffer->added);
}

static void change(uint32_t seed)
{
    for (struct buffer *buffer = buffers; buffer < buffers + buffer_count; buffer++) {
        size_t part = seed % buffer->parts;
        show(buffer);
        add(buffer->start + part * MIB, PART_WORDS, seed);
        buffer->added[part] += seed;
        if (buffer->graph) {
            OK(cuGraphLaunch(buffer->graph, stream));
            buffer->added[0] += ADDED_BY_GRAPH;
        }
        hide(buffer);
    }
    OK(cuStreamSynchronize(stream));
}

static void verify(void)
{
    for (const struct buffer *buffer = buffers; buffer < buffers + buffer_count; buffer++) {
        show(buffer);
        for (size_t part = 0; part < buffer->parts; part++) {
            uint32_t wrong = 0;
            OK(cuMemcpyDtoH(words, buffer->start + part * MIB, MIB));
            for (size_t i = 0; i < PART_WORDS; i++)
                wrong |= words[i] ^ word_of(buffer, part, i);
            OK(wrong != 0);
        }
        hide(buffer);
    }
}

// One bit of the first buffer, so that a digest has the least to go by.
static void flip(size_t byte)
{
    uint8_t value;
    OK(cuMemcpyDtoH(&value, buffers->start + byte, 1));
    snprintf(answer, sizeof answer, "%u", value);
    value ^= 0x80;
    OK(cuMemcpyHtoD(buffers->start + byte, &value, 1));
    OK(cuCtxSynchronize());
}

static void expect_zeros(size_t parts)
{
    CUdeviceptr start;
    OK(cuMemAlloc(&start, parts * MIB));
    for (size_t part = 0; part < parts; part++) {
        OK(cuMemcpyDtoH(words, start + part * MIB, MIB));
        OK(words[0] || memcmp(words, words + 1, MIB - sizeof *words) != 0);
    }
    OK(cuMemFree(start));
}

static void poll_once(void)
{
    size_t available, total;
    OK(cuEventRecord(event, stream));
    while (cuEventQuery(event) == CUDA_ERROR_NOT_READY)
        usleep(100);
    OK(cuMemGetInfo(&available, &total));
    snprintf(answer, sizeof answer, "%zu", available / MIB);
}

// Until there is more input. It answers with the number of rounds.
static void repeat(bool polls)
{
    unsigned rounds = 0;
    for (puts("begun"); !poll(&(struct pollfd){.events = POLLIN}, 1, polls); rounds++) {
        if (polls)
            poll_once();
        else
            change(rounds);
    }
    snprintf(answer, sizeof answer, "%u", rounds);
}

static void export(void)
{
    CUipcMemHandle handle;
    CUresult result = cuIpcGetMemHandle(&handle, buffers[buffer_count - 1].start);
    OK(result && result != CUDA_ERROR_OUT_OF_MEMORY);
    strcpy(answer, "full");
    for (size_t i = 0; !result && i < sizeof handle; i++)
        sprintf(answer + 2 * i, "%02x", (uint8_t)handle.reserved[i]);
}

static void import(const char *text, size_t parts, uint32_t seed)
{
    CUipcMemHandle handle;
    for (size_t i = 0; i < sizeof handle; i++)
        handle.reserved[i] = (char)strtoul((char[]){text[2 * i], text[2 * i + 1], 0}, NULL, 16);
    struct buffer *buffer = new_buffer(IMPORTED, parts, seed);
    if (cuIpcOpenMemHandle(&buffer->start, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)) {
        free(buffer->added);
        strcpy(answer, "refused");
    } else {
        buffer_count++;
    }
}

static void obey(const char *word, size_t number, uint32_t seed, const char *text)
{
    CUgraph graph;
    for (enum route route = 0; route < IMPORTED; route++) {
        if (!strcmp(word, route_names[route])) {
            allocate(route, number, seed);
            return;
        }
    }
    if (!strcmp(word, "imported") && strlen(text) >= 2 * sizeof(CUipcMemHandle))
        import(text, number, seed);
    else if (!strcmp(word, "export"))
        export();
    else if (!strcmp(word, "free"))
        free_last();
    else if (!strcmp(word, "change"))
        change((uint32_t)number);
    else if (!strcmp(word, "check"))
        verify();
    else if (!strcmp(word, "flip"))
        flip(number);
    else if (!strcmp(word, "zeros"))
        expect_zeros(number);
    else if (!strcmp(word, "room"))
        poll_once();
    else if (!strcmp(word, "busy") || !strcmp(word, "poll"))
        repeat(*word == 'p');
    else if (!strcmp(word, "capture"))
        OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    else if (!strcmp(word, "end-capture"))
        OK(cuStreamEndCapture(stream, &graph) || cuGraphDestroy(graph));
    else
        OK(strcmp(word, "nothing") != 0);
}

int main(void)
{
    setvbuf(stdin, NULL, _IONBF, 0);
    setvbuf(stdout, NULL, _IOLBF, 0);
    set_up();
    for (char line[256]; fgets(line, sizeof line, stdin); puts(answer)) {
        char *rest = line + strcspn(line, " \n");
        char *word = strndup(line, (size_t)(rest - line));
        size_t number = strtoul(rest, &rest, 10);
        uint32_t seed = (uint32_t)strtoul(rest, &rest, 10);
        strcpy(answer, "done");
        obey(word, number, seed, rest + strspn(rest, " "));
        free(word);
    }
    return EXIT_SUCCESS;
}
