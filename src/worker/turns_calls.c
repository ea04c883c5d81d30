// The calls that take turns, and those that would upset the watch on their work.
#include <pthread.h>
#include <stdlib.h>

#include "worker/turns.h"

#define LARGE_BYTES MIB // smaller copies and fills take less time than a launch
#define BENEATH (&beneath_turns[driver_is_per_thread])

#define IN_TURN(stream, kind, call)                                                                \
    do {                                                                                           \
        if (turns_are_free())                                                                      \
            return BENEATH->call;                                                                  \
        struct admission admission = turns_enter(stream, kind);                                    \
        CUresult result = BENEATH->call;                                                           \
        turns_leave(&admission);                                                                   \
        return result;                                                                             \
    } while (0)

// Launches of one thing that are within a factor of two in size are taken to cost the same.
static uint64_t kind_of(const void *thing, uint64_t size)
{
    return hash_word(hash_word(0, (uintptr_t)thing), (uint64_t)__builtin_clzll(size | 1));
}

static CUresult launch_kernel(CUfunction function, unsigned x, unsigned y, unsigned z,
                              unsigned block_x, unsigned block_y, unsigned block_z,
                              unsigned shared_bytes, CUstream stream, void **listed, void **extra)
{
    IN_TURN(stream, kind_of(function, (uint64_t)x * y * z),
            cuLaunchKernel(function, x, y, z, block_x, block_y, block_z, shared_bytes, stream,
                           listed, extra));
}

static CUresult launch_cooperative(CUfunction function, unsigned x, unsigned y, unsigned z,
                                   unsigned block_x, unsigned block_y, unsigned block_z,
                                   unsigned shared_bytes, CUstream stream, void **listed)
{
    IN_TURN(stream, kind_of(function, (uint64_t)x * y * z),
            cuLaunchCooperativeKernel(function, x, y, z, block_x, block_y, block_z, shared_bytes,
                                      stream, listed));
}

static CUresult launch_configured(const CUlaunchConfig *c, CUfunction function, void **listed,
                                  void **extra)
{
    IN_TURN(c->hStream, kind_of(function, (uint64_t)c->gridDimX * c->gridDimY * c->gridDimZ),
            cuLaunchKernelEx(c, function, listed, extra));
}

// Its kernels start together, so waiting for a turn on each GPU at once could take for ever.
static CUresult launch_on_devices(CUDA_LAUNCH_PARAMS *list, unsigned count, unsigned flags)
{
    if (!list || !count)
        return BENEATH->cuLaunchCooperativeKernelMultiDevice(list, count, flags);
    IN_TURN(list->hStream, kind_of(list->function, list->gridDimX),
            cuLaunchCooperativeKernelMultiDevice(list, count, flags));
}

static CUresult launch_block(CUfunction function)
{
    IN_TURN(NULL, kind_of(function, 1), cuLaunch(function));
}

static CUresult launch_grid(CUfunction function, int x, int y)
{
    IN_TURN(NULL, kind_of(function, (uint64_t)x * y), cuLaunchGrid(function, x, y));
}

static CUresult launch_grid_in(CUfunction function, int x, int y, CUstream stream)
{
    IN_TURN(stream, kind_of(function, (uint64_t)x * y), cuLaunchGridAsync(function, x, y, stream));
}

static CUresult launch_graph(CUgraphExec graph, CUstream stream)
{
    IN_TURN(stream, kind_of(graph, 1), cuGraphLaunch(graph, stream));
}

static CUresult copy_on_device(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
    if (size < LARGE_BYTES)
        return BENEATH->cuMemcpyDtoDAsync_v2(to, from, size, stream);
    IN_TURN(stream, kind_of(NULL, size), cuMemcpyDtoDAsync_v2(to, from, size, stream));
}

static CUresult fill_8(CUdeviceptr to, unsigned char value, size_t count, CUstream stream)
{
    if (count < LARGE_BYTES)
        return BENEATH->cuMemsetD8Async(to, value, count, stream);
    IN_TURN(stream, kind_of(NULL, count), cuMemsetD8Async(to, value, count, stream));
}

static CUresult fill_16(CUdeviceptr to, unsigned short value, size_t count, CUstream stream)
{
    if (count < LARGE_BYTES / sizeof value)
        return BENEATH->cuMemsetD16Async(to, value, count, stream);
    IN_TURN(stream, kind_of(NULL, count * sizeof value),
            cuMemsetD16Async(to, value, count, stream));
}

static CUresult fill_32(CUdeviceptr to, unsigned value, size_t count, CUstream stream)
{
    if (count < LARGE_BYTES / sizeof value)
        return BENEATH->cuMemsetD32Async(to, value, count, stream);
    IN_TURN(stream, kind_of(NULL, count * sizeof value),
            cuMemsetD32Async(to, value, count, stream));
}

static CUresult set_context(CUcontext context)
{
    turns_current = NULL;
    return BENEATH->cuCtxSetCurrent(context);
}

// An open capture, which ends with the stream where it began or with that stream's context.
struct capture {
    struct capture *next;
    uintptr_t stream;
    CUcontext context;
};

static struct capture *open_captures;
static pthread_mutex_t captures_lock = PTHREAD_MUTEX_INITIALIZER;

static uintptr_t identity_of(CUstream stream)
{
    return !stream || stream == CU_STREAM_PER_THREAD ? (uintptr_t)pthread_self()
                                                     : (uintptr_t)stream;
}

// If it cannot be remembered, it stays counted, which is the safe side.
static CUresult note_capture(CUstream stream, CUresult result)
{
    struct capture *capture = result ? NULL : calloc(1, sizeof *capture);
    if (result)
        turns_count_captures(-1);
    if (capture) {
        capture->stream = identity_of(stream);
        BENEATH->cuCtxGetCurrent(&capture->context);
        pthread_mutex_lock(&captures_lock);
        capture->next = open_captures;
        open_captures = capture;
        pthread_mutex_unlock(&captures_lock);
    }
    return result;
}

// Takes one capture off the list, by its stream or else by its context. It is still counted.
static bool take_capture(uintptr_t stream, CUcontext context)
{
    pthread_mutex_lock(&captures_lock);
    struct capture **link = &open_captures;
    while (*link && (stream ? (*link)->stream != stream : (*link)->context != context))
        link = &(*link)->next;
    struct capture *found = *link;
    bool was_open = found;
    if (found)
        *link = found->next;
    pthread_mutex_unlock(&captures_lock);
    free(found);
    return was_open;
}

static CUresult begin_capture_v1(CUstream stream)
{
    turns_count_captures(1);
    return note_capture(stream, BENEATH->cuStreamBeginCapture(stream));
}

static CUresult begin_capture(CUstream stream, CUstreamCaptureMode mode)
{
    turns_count_captures(1);
    return note_capture(stream, BENEATH->cuStreamBeginCapture_v2(stream, mode));
}

static CUresult begin_capture_to(CUstream stream, CUgraph graph, const CUgraphNode *after,
                                 const CUgraphEdgeData *edges, size_t count,
                                 CUstreamCaptureMode mode)
{
    turns_count_captures(1);
    return note_capture(
        stream, BENEATH->cuStreamBeginCaptureToGraph(stream, graph, after, edges, count, mode));
}

// Some of its errors end the capture and some do not.
static CUresult end_capture(CUstream stream, CUgraph *graph)
{
    CUresult result = BENEATH->cuStreamEndCapture(stream, graph);
    CUstreamCaptureStatus status;
    bool ended = !result || (!BENEATH->cuStreamIsCapturing(stream, &status) &&
                             status == CU_STREAM_CAPTURE_STATUS_NONE);
    if (ended && take_capture(identity_of(stream), NULL))
        turns_count_captures(-1);
    return result;
}

static CUresult destroy_stream(CUstream stream)
{
    CUresult result = BENEATH->cuStreamDestroy_v2(stream);
    if (!result && take_capture(identity_of(stream), NULL))
        turns_count_captures(-1);
    return result;
}

static void forget_context(CUcontext context)
{
    turns_forget(context, 0);
    while (take_capture(0, context))
        turns_count_captures(-1);
}

static CUresult end_context(CUresult (*end)(CUcontext), CUcontext context)
{
    turns_pause();
    CUresult result = end(context);
    CUcontext current = NULL;
    BENEATH->cuCtxGetCurrent(&current);
    if (!result && current != context) // another attachment may keep it
        forget_context(context);
    turns_resume();
    return result;
}

static CUresult destroy_context(CUcontext context)
{
    return end_context(BENEATH->cuCtxDestroy_v2, context);
}

static CUresult detach_context(CUcontext context)
{
    return end_context(BENEATH->cuCtxDetach, context);
}

static CUresult destroy_green_context(CUgreenCtx green)
{
    CUcontext context = NULL;
    BENEATH->cuCtxFromGreenCtx(&context, green);
    turns_pause();
    CUresult result = BENEATH->cuGreenCtxDestroy(green);
    if (!result && context)
        forget_context(context);
    turns_resume();
    return result;
}

// Green contexts end with the primary one, so all of the device's are forgotten until they launch.
static CUresult end_primary(CUresult (*end)(CUdevice), CUdevice device)
{
    turns_pause();
    CUresult result = end(device);
    unsigned flags;
    int active = 1;
    CUcontext primary = NULL;
    if (!BENEATH->cuDevicePrimaryCtxGetState(device, &flags, &active) && !active) {
        turns_forget(NULL, device);
        if (!worker_cvPrimaryContext(&primary, device))
            forget_context(primary);
    }
    turns_resume();
    return result;
}

static CUresult release_primary_v1(CUdevice device)
{
    return end_primary(BENEATH->cuDevicePrimaryCtxRelease, device);
}

static CUresult release_primary(CUdevice device)
{
    return end_primary(BENEATH->cuDevicePrimaryCtxRelease_v2, device);
}

static CUresult reset_primary_v1(CUdevice device)
{
    return end_primary(BENEATH->cuDevicePrimaryCtxReset, device);
}

static CUresult reset_primary(CUdevice device)
{
    return end_primary(BENEATH->cuDevicePrimaryCtxReset_v2, device);
}

void turns_install(void)
{
    for (int per_thread = 0; per_thread < 2; per_thread++) {
        struct driver *table = driver_table(per_thread);
        beneath_turns[per_thread] = *table;
        table->cuLaunchKernel = launch_kernel;
        table->cuLaunchCooperativeKernel = launch_cooperative;
        table->cuLaunchKernelEx = launch_configured;
        table->cuLaunchCooperativeKernelMultiDevice = launch_on_devices;
        table->cuLaunch = launch_block;
        table->cuLaunchGrid = launch_grid;
        table->cuLaunchGridAsync = launch_grid_in;
        table->cuGraphLaunch = launch_graph;
        table->cuMemcpyDtoDAsync_v2 = copy_on_device;
        table->cuMemsetD8Async = fill_8;
        table->cuMemsetD16Async = fill_16;
        table->cuMemsetD32Async = fill_32;
        table->cuCtxSetCurrent = set_context;
        table->cuStreamBeginCapture = begin_capture_v1;
        table->cuStreamBeginCapture_v2 = begin_capture;
        table->cuStreamBeginCaptureToGraph = begin_capture_to;
        table->cuStreamEndCapture = end_capture;
        table->cuStreamDestroy_v2 = destroy_stream;
        table->cuCtxDestroy_v2 = destroy_context;
        table->cuCtxDetach = detach_context;
        table->cuGreenCtxDestroy = destroy_green_context;
        table->cuDevicePrimaryCtxRelease = release_primary_v1;
        table->cuDevicePrimaryCtxRelease_v2 = release_primary;
        table->cuDevicePrimaryCtxReset = reset_primary_v1;
        table->cuDevicePrimaryCtxReset_v2 = reset_primary;
    }
}
