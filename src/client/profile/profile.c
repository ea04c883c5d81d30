#include "client/profile/profile.h"

#include <fnmatch.h>

#include "base/clock.h"
#include "base/log.h"
#include "client/profile/activity.h"
#include "client/rpc/stats.h"
#include "client/rpc/trace.h"
#include "client/state/captures.h"
#include "cupti_names.h"
#include "tables/symbols.h"

// Records are fetched after about this many, so that the worker never has to keep more.
#define FETCH_INTERVAL 65536
#define RECORDS_PER_GRAPH 256

#define RUNTIME(name) CUPTI_RUNTIME_TRACE_CBID_##name

// The first that matches a symbol counts.
static const struct family_of_calls {
    const char *pattern;
    CUpti_CallbackId runtime_id;
    bool is_kernel_launch;
} families[] = {
    {"cuLaunchKernelEx*", RUNTIME(cudaLaunchKernelExC_v11060), true},
    {"cuLaunchKernel*", RUNTIME(cudaLaunchKernel_v7000), true},
    {"cuLaunchCooperativeKernel?(_ptsz)", RUNTIME(cudaLaunchCooperativeKernel_v9000), true},
    {"cuGraphLaunch*", RUNTIME(cudaGraphLaunch_v10000), false},
    {"cuMemcpy*Async*", RUNTIME(cudaMemcpyAsync_v3020), false},
    {"cuMemcpy*", RUNTIME(cudaMemcpy_v3020), false},
    {"cuMemset*Async*", RUNTIME(cudaMemsetAsync_v3020), false},
    {"cuMemset*", RUNTIME(cudaMemset_v3020), false},
    {"cuCtxSynchronize*", RUNTIME(cudaDeviceSynchronize_v3020), false},
    {"cuStreamSynchronize*", RUNTIME(cudaStreamSynchronize_v3020), false},
    {"cuStreamWaitEvent*", RUNTIME(cudaStreamWaitEvent_v3020), false},
    {"cuEventSynchronize", RUNTIME(cudaEventSynchronize_v3020), false},
    {"cuMemAlloc_v2", RUNTIME(cudaMalloc_v3020), false},
    {"cuMemFree_v2", RUNTIME(cudaFree_v3020), false},
};

#define AS_NAME(name) [CUPTI_DRIVER_TRACE_CBID_##name] = #name,
static const char *const driver_call_names[] = {EACH_CUPTI_DRIVER_CALL(AS_NAME)};

// See entry.inc.
extern void *_Atomic entry_targets[SYMBOL_COUNT];
atomic_bool entry_is_observed[SYMBOL_COUNT];
CUresult observe_call(unsigned symbol, const uint64_t *arguments);

static struct {
    const struct family_of_calls *family;
    CUpti_CallbackId driver_id;
} symbols[SYMBOL_COUNT];

static const struct profiler *_Atomic profiler;
static _Atomic uint32_t last_correlation;
static _Atomic unsigned records_expected;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // for what follows, and for activity.h
static bool profiler_wants_calls;
static bool profiler_wants_gpu;
static bool cuda_has_started;
static bool is_recording;
static bool has_recorded;

const char *driver_call_name(CUpti_CallbackId id)
{
    return id < COUNT_OF(driver_call_names) ? driver_call_names[id] : NULL;
}

static void classify_symbols(void)
{
    for (size_t i = 0; i < SYMBOL_COUNT; i++) {
        for (size_t f = 0; !symbols[i].family && f < COUNT_OF(families); f++)
            if (fnmatch(families[f].pattern, symbol_names[i], FNM_EXTMATCH) == 0)
                symbols[i].family = &families[f];
        for (size_t id = 0; symbols[i].family && id < COUNT_OF(driver_call_names); id++)
            if (driver_call_names[id] && strcmp(driver_call_names[id], symbol_names[i]) == 0)
                symbols[i].driver_id = (CUpti_CallbackId)id;
    }
}

// Needs the lock.
static bool follow_wishes(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, classify_symbols);
    bool wants_gpu = profiler_wants_gpu || trace_is_on();
    if (cuda_has_started && wants_gpu != is_recording)
        is_recording = activity_switch(wants_gpu) && wants_gpu;
    has_recorded |= is_recording;
    bool observes = is_recording || profiler_wants_calls;
    for (size_t i = 0; i < SYMBOL_COUNT; i++)
        entry_is_observed[i] = observes && symbols[i].family;
    entries_are_watched = observes || stats_enabled;
    return !cuda_has_started || is_recording;
}

void profile_start(void)
{
    pthread_mutex_lock(&lock);
    cuda_has_started = true;
    if (profiler_wants_gpu || trace_is_on())
        follow_wishes();
    pthread_mutex_unlock(&lock);
}

bool profile_want(const struct profiler *wanting, bool wants_calls, bool wants_gpu)
{
    pthread_mutex_lock(&lock);
    profiler = wanting;
    profiler_wants_calls = wants_calls;
    profiler_wants_gpu = wants_gpu;
    bool records = follow_wishes();
    pthread_mutex_unlock(&lock);
    return records || !wants_gpu;
}

static const char *copy_name(uint8_t kind)
{
    return kind == CUPTI_ACTIVITY_MEMCPY_KIND_HTOD   ? "copy to the GPU"
           : kind == CUPTI_ACTIVITY_MEMCPY_KIND_DTOH ? "copy from the GPU"
                                                     : "copy";
}

static void trace_record(union activity record)
{
    bool is_kernel = record.kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
    bool is_fill = record.kind == CUPTI_ACTIVITY_KIND_MEMSET;
    trace_add(&(struct trace_event){
        .name = is_kernel ? record.kernel.name
                : is_fill ? "fill"
                          : copy_name(record.copy.copyKind),
        .category = "gpu",
        .is_on_gpu = true,
        .stream = activity_stream(&record),
        .start_ns = (int64_t)record.start,
        .length_ns = (int64_t)(record.end - record.start),
        .bytes = is_kernel ? 0 : record.copy.bytes, // the other kinds have it in the same place
        .correlation = *activity_correlation(&record),
    });
}

static void take(const union activity *record)
{
    if (trace_is_on())
        trace_record(*record);
    if (profiler)
        profiler->take(record);
}

void profile_fetch(bool is_forced)
{
    if (connection_check())
        return;
    pthread_mutex_lock(&lock);
    records_expected = 0;
    uint64_t began_ns = (uint64_t)clock_ns();
    if (profiler)
        profiler->expect();
    size_t dropped = has_recorded ? activity_fetch(is_forced, take) : 0;
    if (profiler)
        profiler->fetched(began_ns, dropped);
    pthread_mutex_unlock(&lock);
    if (dropped)
        log_once(LOG_WARN,
                 "the profile lacks %zu records of the GPU's work; profile less at a time",
                 dropped);
}

static uint32_t next_correlation(void)
{
    uint32_t correlation;
    while (!(correlation = ++last_correlation & ~CORRELATION_PAGEABLE))
        ;
    return correlation;
}

typedef CUresult entry_point(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t,
                             uint64_t, uint64_t, uint64_t, uint64_t);

static CUresult call_target(unsigned symbol, const uint64_t *a)
{
    entry_point *target = entry_targets[symbol];
    return target(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
}

CUresult observe_call(unsigned symbol, const uint64_t *arguments)
{
    struct thread *thread = &this_thread;
    if (thread->correlation || connection.refusal)
        return call_target(symbol, arguments);
    const struct family_of_calls *family = symbols[symbol].family;
    const struct profiler *observer = profiler;
    struct observed_call call = {symbol_names[symbol],
                                 symbols[symbol].driver_id,
                                 family->runtime_id,
                                 family->is_kernel_launch,
                                 arguments,
                                 .correlation = next_correlation()};
    thread->correlation = call.correlation;
    if (observer)
        observer->enter(&call);
    call.result = call_target(symbol, arguments);
    if (observer)
        observer->leave(&call);
    thread->correlation = 0;
    bool is_graph = family->runtime_id == RUNTIME(cudaGraphLaunch_v10000);
    if (atomic_fetch_add(&records_expected, is_graph ? RECORDS_PER_GRAPH : 1) >= FETCH_INTERVAL &&
        !captures_are_open() && !thread->in_callback)
        profile_fetch(false);
    return call.result;
}

__attribute__((destructor)) static void finish_trace(void)
{
    if (!trace_is_on())
        return;
    profiler = NULL; // its library may have ended
    profile_fetch(true);
}
