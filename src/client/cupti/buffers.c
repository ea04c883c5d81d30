#include "client/cupti/buffers.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static CUpti_BuffersCallbackRequestFunc request_buffer;
static CUpti_BuffersCallbackCompleteFunc complete_buffer;
static struct {
    uint8_t *bytes;
    size_t size;
    size_t used;
    size_t records;
    size_t record_limit; // zero for none
} current;
static _Atomic size_t dropped_records;

// A reader of any release finds its fields at the start of these.
static size_t size_of(CUpti_ActivityKind kind)
{
    switch (kind) {
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL:
        return sizeof(CUpti_ActivityKernel13);
    case CUPTI_ACTIVITY_KIND_MEMCPY:
        return sizeof(CUpti_ActivityMemcpy7);
    case CUPTI_ACTIVITY_KIND_MEMCPY2:
        return sizeof(CUpti_ActivityMemcpyPtoP5);
    case CUPTI_ACTIVITY_KIND_MEMSET:
        return sizeof(CUpti_ActivityMemset5);
    case CUPTI_ACTIVITY_KIND_DRIVER:
    case CUPTI_ACTIVITY_KIND_RUNTIME:
        return sizeof(CUpti_ActivityAPI);
    case CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION:
        return sizeof(CUpti_ActivityExternalCorrelation);
    case CUPTI_ACTIVITY_KIND_OVERHEAD:
        return sizeof(CUpti_ActivityOverhead3);
    default:
        return 0;
    }
}

CUptiResult client_cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                                  CUpti_BuffersCallbackCompleteFunc complete)
{
    if (!request || !complete)
        return CUPTI_ERROR_INVALID_PARAMETER;
    if (complete != complete_buffer)
        buffers_hand_back(); // to the profiler that lent it
    pthread_mutex_lock(&lock);
    request_buffer = request;
    complete_buffer = complete;
    pthread_mutex_unlock(&lock);
    return CUPTI_SUCCESS;
}

CUptiResult client_cuptiActivityGetNextRecord(uint8_t *buffer, size_t used, CUpti_Activity **record)
{
    if (!buffer || !record)
        return CUPTI_ERROR_INVALID_PARAMETER;
    size_t at = *record ? (size_t)((uint8_t *)*record - buffer) + size_of((*record)->kind) : 0;
    if (at + sizeof **record > used)
        return CUPTI_ERROR_MAX_LIMIT_REACHED;
    CUpti_Activity *next = (CUpti_Activity *)(buffer + at);
    if (!size_of(next->kind))
        return CUPTI_ERROR_INVALID_KIND;
    *record = next;
    return CUPTI_SUCCESS;
}

CUptiResult client_cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream,
                                                     size_t *dropped)
{
    (void)context, (void)stream;
    if (!dropped)
        return CUPTI_ERROR_INVALID_PARAMETER;
    *dropped = atomic_exchange(&dropped_records, 0);
    return CUPTI_SUCCESS;
}

static void hand_back(void)
{
    if (current.bytes)
        complete_buffer(NULL, 0, current.bytes, current.size, current.used);
    memset(&current, 0, sizeof current);
}

static bool has_room(size_t size)
{
    return current.bytes && size <= current.size - current.used &&
           (!current.record_limit || current.records < current.record_limit);
}

static bool make_room(size_t size)
{
    if (has_room(size) || !request_buffer)
        return request_buffer;
    hand_back();
    request_buffer(&current.bytes, &current.size, &current.record_limit);
    return has_room(size);
}

void buffers_add(const void *record, size_t size)
{
    size_t whole = size_of(((const CUpti_Activity *)record)->kind);
    pthread_mutex_lock(&lock);
    if (make_room(whole)) {
        memcpy(memset(current.bytes + current.used, 0, whole), record, size);
        current.used += whole;
        current.records++;
    } else {
        dropped_records++;
    }
    pthread_mutex_unlock(&lock);
}

void buffers_note_dropped(size_t count)
{
    dropped_records += count;
}

void buffers_hold_one(void)
{
    pthread_mutex_lock(&lock);
    make_room(0);
    pthread_mutex_unlock(&lock);
}

void buffers_hand_back(void)
{
    pthread_mutex_lock(&lock);
    hand_back();
    pthread_mutex_unlock(&lock);
}
