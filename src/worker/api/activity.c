// Records what the GPU does for the client's calls. CUPTI sees only this process, and the worker's
// own work is left out, since it is not done for a request with a correlation.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/handle_map.h"
#include "protocol/install.h"
#include "worker/core/cupti.h"
#include "worker/core/driver.h"
#include "worker/policy/suspend/blockers.h"

#define BUFFER_BYTES MIB
#define GENERATION_CALLS (1 << 18)

static const CUpti_ActivityKind kinds[] = {CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMCPY2,
                                           CUPTI_ACTIVITY_KIND_MEMSET,
                                           CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL};

static pthread_mutex_t switch_lock = PTHREAD_MUTEX_INITIALIZER;
static CUpti_SubscriberHandle subscriber;
static atomic_bool is_attached;

// CUPTI's id of a call -> the request's. Any number of records may follow a call, so its entry
// stays until the map has been replaced twice.
static pthread_mutex_t correlations_lock = PTHREAD_MUTEX_INITIALIZER;
static struct handle_map correlations;
static struct handle_map older_correlations;

static pthread_mutex_t ready_lock = PTHREAD_MUTEX_INITIALIZER;
static struct message ready;
static struct handle_map names_sent;
static size_t dropped;

static void note_call(void *unused, CUpti_CallbackDomain domain, CUpti_CallbackId function,
                      const void *data)
{
    (void)unused, (void)function;
    const CUpti_CallbackData *call = data;
    if (!serving.correlation || domain != CUPTI_CB_DOMAIN_DRIVER_API ||
        call->callbackSite != CUPTI_API_ENTER || !call->correlationId)
        return;
    pthread_mutex_lock(&correlations_lock);
    if (correlations.count == GENERATION_CALLS) {
        handle_map_release(&older_correlations);
        older_correlations = correlations;
        correlations = (struct handle_map){0};
    }
    handle_map_put(&correlations, call->correlationId, (void *)(uintptr_t)serving.correlation);
    pthread_mutex_unlock(&correlations_lock);
}

static uint32_t correlation_of(uint32_t call)
{
    pthread_mutex_lock(&correlations_lock);
    void *found = call ? handle_map_get(&correlations, call) : NULL;
    if (call && !found)
        found = handle_map_get(&older_correlations, call);
    pthread_mutex_unlock(&correlations_lock);
    return (uint32_t)(uintptr_t)found;
}

// Needs the ready lock.
static void keep(const CUpti_Activity *given)
{
    struct activity_layout layout = activity_layout(given->kind);
    if (!layout.size)
        return;
    union activity record;
    memcpy(&record, given, layout.size);
    uint32_t *correlation = activity_correlation(&record);
    // A forced flush also gives the work that has not ended.
    if (!record.start || record.end < record.start ||
        !(*correlation = correlation_of(*correlation)))
        return;
    memset((char *)&record + layout.reserved, 0, sizeof(void *));
    bool is_kernel = record.kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
    const char *name = is_kernel && record.kernel.name ? record.kernel.name : "";
    size_t length = strlen(name);
    size_t most = layout.size + length + 3 * FIELD_ALIGNMENT;
    if (ready.size + most > ACTIVITY_BYTES_LIMIT ||
        (most > ready.capacity - ready.size && !message_grow(&ready, most))) {
        ready.failed = false;
        dropped++;
        return;
    }
    if (!is_kernel) {
        put_blob(&ready, &record, layout.size);
        return;
    }
    uint64_t hash = hash_bytes(0, name, length) | 1;
    record.kernel.name = (const char *)hash;
    record.kernel.pAccessPolicyWindow = NULL;
    put_blob(&ready, &record, layout.size);
    put_string(&ready, handle_map_get(&names_sent, hash) ? NULL : name);
    handle_map_put(&names_sent, hash, &names_sent);
}

static void give_buffer(uint8_t **buffer, size_t *size, size_t *record_limit)
{
    *buffer = malloc(BUFFER_BYTES);
    *size = *buffer ? BUFFER_BYTES : 0;
    *record_limit = 0;
}

static void take_buffer(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size,
                        size_t used)
{
    (void)size;
    size_t lost = 0;
    cupti.cuptiActivityGetNumDroppedRecords(context, stream, &lost);
    pthread_mutex_lock(&ready_lock);
    dropped += lost;
    for (CUpti_Activity *record = NULL;
         used && cupti.cuptiActivityGetNextRecord(buffer, used, &record) == CUPTI_SUCCESS;)
        keep(record);
    pthread_mutex_unlock(&ready_lock);
    free(buffer);
}

static bool succeeded(CUptiResult result, struct problem *problem)
{
    return !result ||
           problem_set(problem, "the server's CUPTI gave error %d; " CUPTI_REMEDY, (int)result);
}

static bool attach(struct problem *problem)
{
    if (!cupti_load(problem) ||
        (!subscriber && !succeeded(cupti.cuptiSubscribe(&subscriber, note_call, NULL), problem)))
        return false;
    // The driver does not say that it can checkpoint a process with a tool in it.
    suspend_block_for_good(BLOCKER_PROFILER);
    message_init(&ready);
    return succeeded(cupti.cuptiActivityRegisterCallbacks(give_buffer, take_buffer), problem);
}

static bool switch_recording(bool is_on, struct problem *problem)
{
    if (!is_attached && !attach(problem))
        return false;
    is_attached = true;
    CUptiResult result = cupti.cuptiEnableDomain(is_on, subscriber, CUPTI_CB_DOMAIN_DRIVER_API);
    for (size_t i = 0; !result && i < COUNT_OF(kinds); i++)
        result = (is_on ? cupti.cuptiActivityEnable : cupti.cuptiActivityDisable)(kinds[i]);
    return succeeded(result, problem);
}

CUresult worker_cvRecordActivity(int is_on, char *problem, size_t capacity)
{
    if (!problem)
        return CUDA_ERROR_INVALID_VALUE;
    struct problem cause;
    pthread_mutex_lock(&switch_lock);
    struct quiet quiet = quiet_begin();
    bool done = switch_recording(is_on, &cause);
    quiet_end(quiet);
    pthread_mutex_unlock(&switch_lock);
    if (!done)
        snprintf(problem, capacity, "%s", cause.text);
    return done ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult worker_cvActivityClock(uint64_t *now)
{
    return is_attached && now && !cupti.cuptiGetTimestamp(now) ? CUDA_SUCCESS
                                                               : CUDA_ERROR_INVALID_VALUE;
}

CUresult worker_cvFlushActivity(int is_forced, size_t *size, size_t *dropped_since)
{
    if (!is_attached || !size || !dropped_since)
        return CUDA_ERROR_INVALID_VALUE;
    struct quiet quiet = quiet_begin();
    cupti.cuptiActivityFlushAll(is_forced ? CUPTI_ACTIVITY_FLAG_FLUSH_FORCED : 0);
    quiet_end(quiet);
    pthread_mutex_lock(&ready_lock);
    *size = ready.size;
    *dropped_since = dropped;
    dropped = 0;
    pthread_mutex_unlock(&ready_lock);
    return CUDA_SUCCESS;
}

CUresult worker_cvTakeActivity(char *records, size_t size)
{
    pthread_mutex_lock(&ready_lock);
    bool fits = is_attached && records && size <= ready.size && size % FIELD_ALIGNMENT == 0;
    if (fits) {
        memcpy(records, ready.bytes, size);
        memmove(ready.bytes, ready.bytes + size, ready.size -= size);
    }
    if (fits && !ready.size)
        message_release(&ready);
    pthread_mutex_unlock(&ready_lock);
    return fits ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
