#include "client/cupti/records.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "client/cupti/buffers.h"
#include "client/cupti/subscriber.h"
#include "client/profile/clock_map.h"

#define KIND(name) (1ULL << CUPTI_ACTIVITY_KIND_##name)
#define GPU_KINDS (KIND(CONCURRENT_KERNEL) | KIND(MEMCPY) | KIND(MEMCPY2) | KIND(MEMSET))
#define KNOWN_KINDS                                                                                \
    (GPU_KINDS | KIND(DRIVER) | KIND(RUNTIME) | KIND(EXTERNAL_CORRELATION) | KIND(OVERHEAD))
#define CLOCK_SAMPLES 3 // the thread may lose its core between two readings
#define CLOCK_SPAN_NS (10 * NS_PER_MS)

// The ids that a thread has pushed, of one kind.
struct id_stack {
    uint64_t *ids;
    size_t depth;
    size_t capacity;
};

static _Atomic uint64_t kinds;
static _Atomic uint64_t unflushed_kinds; // their records may still come
static atomic_bool muted_driver_calls[CUPTI_DRIVER_TRACE_CBID_SIZE];
static atomic_bool muted_runtime_calls[CUPTI_RUNTIME_TRACE_CBID_SIZE];
static atomic_bool uses_system_thread_ids;
static _Atomic CUpti_TimestampCallbackFunc own_clock;
static _Atomic uint32_t process;
static pthread_key_t stacks_key;
static _Thread_local struct id_stack *stacks;

static pthread_mutex_t clock_lock = PTHREAD_MUTEX_INITIALIZER;
static struct clock_pair first_pair;
static struct clock_map to_own_clock; // for the fetch in progress

static uint64_t now(void)
{
    CUpti_TimestampCallbackFunc clock = own_clock;
    if (clock)
        return clock();
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return (uint64_t)time.tv_sec * NS_PER_S + (uint64_t)time.tv_nsec;
}

static bool read_own_clock(uint64_t *reading)
{
    *reading = now();
    return true;
}

// From clock_ns() to the profiler's clock.
static struct clock_pair compare_clocks(void)
{
    struct clock_pair pair = {0};
    clock_pair_measure(read_own_clock, CLOCK_SAMPLES, &pair);
    return (struct clock_pair){pair.to, pair.from};
}

static void restart_clock(void)
{
    pthread_mutex_lock(&clock_lock);
    first_pair = compare_clocks();
    pthread_mutex_unlock(&clock_lock);
}

static uint32_t thread_id(void)
{
    static _Thread_local uint32_t system_id;
    if (!uses_system_thread_ids)
        return (uint32_t)pthread_self();
    return system_id ? system_id : (system_id = (uint32_t)syscall(SYS_gettid));
}

static void enter(struct observed_call *call)
{
    subscriber_tell(call, CUPTI_API_ENTER);
    call->began = now();
}

// Only the driver's calls are seen, but of those PyTorch shows nothing but launches. So where the
// runtime's calls are wanted too, any other is given as the runtime's function that does the same.
static CUpti_ActivityKind kind_for(const struct observed_call *call, uint64_t wanted)
{
    bool as_driver = wanted & KIND(DRIVER) && !muted_driver_calls[call->driver_id];
    bool as_runtime = wanted & KIND(RUNTIME) && !muted_runtime_calls[call->runtime_id];
    bool is_shown = call->driver_id == CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel ||
                    call->driver_id == CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx;
    if (as_driver && (is_shown || !as_runtime))
        return CUPTI_ACTIVITY_KIND_DRIVER;
    return as_runtime ? CUPTI_ACTIVITY_KIND_RUNTIME : CUPTI_ACTIVITY_KIND_INVALID;
}

static void add_external_ids(uint32_t correlation)
{
    for (unsigned kind = 0; stacks && kind < CUPTI_EXTERNAL_CORRELATION_KIND_SIZE; kind++) {
        if (!stacks[kind].depth)
            continue;
        CUpti_ActivityExternalCorrelation record = {CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION, kind,
                                                    stacks[kind].ids[stacks[kind].depth - 1],
                                                    correlation, 0};
        buffers_add(&record, sizeof record);
    }
}

static void leave(struct observed_call *call)
{
    uint64_t wanted = kinds;
    CUpti_ActivityAPI record = {.kind = kind_for(call, wanted),
                                .start = call->began,
                                .end = now(),
                                .processId = process,
                                .threadId = thread_id(),
                                .correlationId = call->correlation,
                                .returnValue = call->result};
    record.cbid = record.kind == CUPTI_ACTIVITY_KIND_DRIVER ? call->driver_id : call->runtime_id;
    if (wanted & KIND(EXTERNAL_CORRELATION))
        add_external_ids(call->correlation);
    if (record.kind)
        buffers_add(&record, sizeof record);
    else if (wanted & GPU_KINDS)
        buffers_hold_one();
    subscriber_tell(call, CUPTI_API_EXIT);
}

// The profiler's clock may tick at any rate, which takes a little time to measure.
static void expect(void)
{
    pthread_mutex_lock(&clock_lock);
    struct clock_pair first = first_pair;
    pthread_mutex_unlock(&clock_lock);
    int64_t lacking_ns = CLOCK_SPAN_NS - (clock_ns() - (int64_t)first.from);
    if (own_clock && lacking_ns > 0)
        usleep((useconds_t)(lacking_ns / NS_PER_US));
    to_own_clock = clock_map_make(first, compare_clocks());
    if (!own_clock)
        to_own_clock.rate = 1;
}

static void take(const union activity *given)
{
    if (!(unflushed_kinds >> given->kind & 1))
        return;
    union {
        union activity record;
        CUpti_ActivityMemcpy6 copy;
    } newer = {*given};
    newer.record.start = clock_map_apply(to_own_clock, given->start);
    newer.record.end = clock_map_apply(to_own_clock, given->end);
    bool is_copy = given->kind == CUPTI_ACTIVITY_KIND_MEMCPY;
    if (is_copy)
        newer.copy.copyCount = 1;
    buffers_add(&newer, is_copy ? sizeof newer.copy : activity_layout(given->kind).size);
}

static void fetched(uint64_t began_ns, size_t dropped)
{
    buffers_note_dropped(dropped);
    CUpti_ActivityOverhead3 record = {.kind = CUPTI_ACTIVITY_KIND_OVERHEAD,
                                      .overheadKind = CUPTI_ACTIVITY_OVERHEAD_CUPTI_BUFFER_FLUSH,
                                      .objectKind = CUPTI_ACTIVITY_OBJECT_THREAD,
                                      .objectId.pt = {process, thread_id()},
                                      .start = clock_map_apply(to_own_clock, began_ns),
                                      .end = now()};
    if (kinds & KIND(OVERHEAD))
        buffers_add(&record, sizeof record);
}

bool records_follow_wishes(void)
{
    static const struct profiler profiler = {enter, leave, expect, take, fetched};
    return profile_want(&profiler, kinds || subscriber_wants_calls(), kinds & GPU_KINDS);
}

static uint64_t bit_of(CUpti_ActivityKind kind)
{
    return (unsigned)kind < 64 ? 1ULL << kind & KNOWN_KINDS : 0;
}

CUptiResult client_cuptiActivityEnable(CUpti_ActivityKind kind)
{
    static atomic_bool refused[CUPTI_ACTIVITY_KIND_COUNT];
    if ((unsigned)kind >= CUPTI_ACTIVITY_KIND_COUNT || !kind)
        return CUPTI_ERROR_INVALID_KIND;
    uint64_t bit = bit_of(kind);
    if (!bit && !atomic_exchange(&refused[kind], true))
        log_warn("CUPTI's activity records of kind %d are not supported", kind);
    if (!bit)
        return CUPTI_ERROR_NOT_SUPPORTED;
    process = (uint32_t)getpid();
    if (!atomic_fetch_or(&unflushed_kinds, bit))
        restart_clock();
    kinds |= bit;
    if (records_follow_wishes())
        return CUPTI_SUCCESS;
    kinds &= ~GPU_KINDS;
    records_follow_wishes();
    return bit & GPU_KINDS ? CUPTI_ERROR_NOT_SUPPORTED : CUPTI_SUCCESS;
}

CUptiResult client_cuptiActivityDisable(CUpti_ActivityKind kind)
{
    kinds &= ~bit_of(kind);
    records_follow_wishes();
    return CUPTI_SUCCESS;
}

static CUptiResult mute(atomic_bool *muted, size_t count, CUpti_CallbackId id, bool is_muted)
{
    if (id >= count)
        return CUPTI_ERROR_INVALID_PARAMETER;
    muted[id] = is_muted;
    return CUPTI_SUCCESS;
}

CUptiResult client_cuptiActivityEnableDriverApi(CUpti_CallbackId id, uint8_t is_on)
{
    return mute(muted_driver_calls, COUNT_OF(muted_driver_calls), id, !is_on);
}

CUptiResult client_cuptiActivityEnableRuntimeApi(CUpti_CallbackId id, uint8_t is_on)
{
    return mute(muted_runtime_calls, COUNT_OF(muted_runtime_calls), id, !is_on);
}

CUptiResult client_cuptiActivityFlushAll(uint32_t flags)
{
    bool is_forced = flags & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED;
    profile_fetch(is_forced);
    if (is_forced)
        unflushed_kinds = kinds;
    buffers_hand_back();
    return CUPTI_SUCCESS;
}

CUptiResult client_cuptiFinalize(void)
{
    kinds = 0;
    records_follow_wishes();
    return client_cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
}

CUptiResult client_cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock)
{
    if (!clock)
        return CUPTI_ERROR_INVALID_PARAMETER;
    own_clock = clock;
    restart_clock();
    return CUPTI_SUCCESS;
}

CUptiResult client_cuptiGetTimestamp(uint64_t *time)
{
    if (!time)
        return CUPTI_ERROR_INVALID_PARAMETER;
    *time = now();
    return CUPTI_SUCCESS;
}

CUptiResult client_cuptiSetThreadIdType(CUpti_ActivityThreadIdType type)
{
    uses_system_thread_ids = type == CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM;
    return CUPTI_SUCCESS;
}

static void free_stacks(void *own)
{
    for (size_t kind = 0; kind < CUPTI_EXTERNAL_CORRELATION_KIND_SIZE; kind++)
        free(stacks[kind].ids);
    free(own);
    stacks = NULL;
}

static void create_stacks_key(void)
{
    pthread_key_create(&stacks_key, free_stacks);
}

CUptiResult client_cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind kind,
                                                          uint64_t id)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!kind || (unsigned)kind >= CUPTI_EXTERNAL_CORRELATION_KIND_SIZE)
        return CUPTI_ERROR_INVALID_PARAMETER;
    if (!stacks) {
        if (!(stacks = calloc(CUPTI_EXTERNAL_CORRELATION_KIND_SIZE, sizeof *stacks)))
            return CUPTI_ERROR_OUT_OF_MEMORY;
        pthread_once(&once, create_stacks_key);
        pthread_setspecific(stacks_key, stacks);
    }
    struct id_stack *stack = &stacks[kind];
    if (stack->depth == stack->capacity) {
        size_t capacity = 2 * stack->capacity + 16;
        uint64_t *ids = reallocarray(stack->ids, capacity, sizeof *ids);
        if (!ids)
            return CUPTI_ERROR_OUT_OF_MEMORY;
        *stack = (struct id_stack){ids, stack->depth, capacity};
    }
    stack->ids[stack->depth++] = id;
    return CUPTI_SUCCESS;
}

CUptiResult client_cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind,
                                                         uint64_t *id)
{
    if (!kind || (unsigned)kind >= CUPTI_EXTERNAL_CORRELATION_KIND_SIZE)
        return CUPTI_ERROR_INVALID_PARAMETER;
    if (!stacks || !stacks[kind].depth)
        return CUPTI_ERROR_QUEUE_EMPTY;
    stacks[kind].depth--;
    if (id)
        *id = stacks[kind].ids[stacks[kind].depth];
    return CUPTI_SUCCESS;
}
