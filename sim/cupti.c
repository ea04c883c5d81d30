// A simulated libcupti, with what a worker uses. Each piece of work counts as a call of its own.
#include <stdatomic.h>
#include <stdlib.h>

#include "base/clock.h"
#include "tool.h"

#pragma GCC visibility push(default)
#include "protocol/activity.h"
#pragma GCC visibility pop

// Its clock agrees with none of the machine's, as a remote server's would not.
#define CLOCK_OFFSET_NS (1000 * NS_PER_S)

// A record in a buffer.
struct slot {
    union activity record;
    char name[256];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static CUpti_BuffersCallbackRequestFunc request_buffer;
static CUpti_BuffersCallbackCompleteFunc complete_buffer;
static uint8_t *buffer;
static size_t buffer_size;
static size_t used;

static CUpti_CallbackFunc subscriber;
static atomic_bool calls_back;
static atomic_bool is_recording;

static uint32_t queued(void)
{
    static uint32_t last_correlation = 1000;
    CUpti_CallbackData call = {CUPTI_API_ENTER, .correlationId = ++last_correlation};
    if (calls_back)
        subscriber(NULL, CUPTI_CB_DOMAIN_DRIVER_API, 0, &call);
    return is_recording ? call.correlationId : 0;
}

static uint64_t volume_of(struct extent extent)
{
    return extent.width * extent.height * extent.depth;
}

static uint8_t memory_kind(bool is_on_host)
{
    return is_on_host ? CUPTI_ACTIVITY_MEMORY_KIND_PINNED : CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
}

#define COMMON(name)                                                                               \
    .kind = CUPTI_ACTIVITY_KIND_##name, .start = (uint64_t)(done->start + CLOCK_OFFSET_NS),        \
    .end = (uint64_t)(done->end + CLOCK_OFFSET_NS), .deviceId = (uint32_t)done->device,            \
    .contextId = 1, .streamId = done->stream, .correlationId = done->correlation

static union activity describe(const struct tool_record *done)
{
    const struct work *work = done->work;
    const unsigned *grid = work->kernel.shape.grid;
    const unsigned *block = work->kernel.shape.block;
    switch (work->node_type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
        return (union activity){.kernel = {COMMON(CONCURRENT_KERNEL), .gridX = grid[0],
                                           .gridY = grid[1], .gridZ = grid[2], .blockX = block[0],
                                           .blockY = block[1], .blockZ = block[2],
                                           .registersPerThread = 16}};
    case CU_GRAPH_NODE_TYPE_MEMCPY:
        return (union activity){
            .copy = {COMMON(MEMCPY), .bytes = volume_of(work->copy.extent),
                     .copyKind = done->is_from_host ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD
                                 : done->is_to_host ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOH
                                                    : CUPTI_ACTIVITY_MEMCPY_KIND_DTOD,
                     .srcKind = memory_kind(done->is_from_host),
                     .dstKind = memory_kind(done->is_to_host)}};
    case CU_GRAPH_NODE_TYPE_MEMSET:
        return (union activity){.fill = {COMMON(MEMSET), .bytes = volume_of(work->fill.extent),
                                         .memoryKind = memory_kind(false)}};
    default:
        return (union activity){.kind = CUPTI_ACTIVITY_KIND_INVALID};
    }
}

static void hand_back(void)
{
    if (buffer)
        complete_buffer(NULL, 0, buffer, buffer_size, used);
    buffer = NULL;
    buffer_size = used = 0;
}

static void finished(const struct tool_record *done)
{
    union activity record = describe(done);
    if (!record.kind)
        return;
    pthread_mutex_lock(&lock);
    if (used + sizeof(struct slot) > buffer_size) {
        hand_back();
        request_buffer(&buffer, &buffer_size, &(size_t){0});
    }
    struct slot *slot = (struct slot *)(buffer + used);
    *slot = (struct slot){record, ""};
    if (record.kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)
        slot->record.kernel.name = strncpy(slot->name, done->kernel_name, sizeof slot->name - 1);
    used += sizeof *slot;
    pthread_mutex_unlock(&lock);
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback, void *data)
{
    static const struct tool tool = {queued, finished};
    subscriber = callback;
    *handle = (CUpti_SubscriberHandle)&subscriber;
    culvert_sim_attach(&tool);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableDomain(uint32_t is_on, CUpti_SubscriberHandle handle,
                              CUpti_CallbackDomain domain)
{
    calls_back = is_on;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete)
{
    request_buffer = request;
    complete_buffer = complete;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind)
{
    is_recording = true;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind)
{
    is_recording = false;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t flags)
{
    pthread_mutex_lock(&lock);
    hand_back();
    pthread_mutex_unlock(&lock);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *bytes, size_t size, CUpti_Activity **record)
{
    uint8_t *next = *record ? (uint8_t *)*record + sizeof(struct slot) : bytes;
    *record = (CUpti_Activity *)next;
    return next < bytes + size ? CUPTI_SUCCESS : CUPTI_ERROR_MAX_LIMIT_REACHED;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *dropped)
{
    *dropped = 0;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetTimestamp(uint64_t *now)
{
    *now = (uint64_t)(clock_ns() + CLOCK_OFFSET_NS);
    return CUPTI_SUCCESS;
}
