#include "client/rpc/stats.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/settings.h"
#include "client/rpc/trace.h"
#include "tables/symbols.h"

#define ROWS_SHOWN 12

enum reason {
    REASON_ANSWER,
    REASON_GPU,
    REASON_FIRST,
    REASON_COPY,
    REASON_CAPTURE,
    REASON_CONTEXT,
    REASON_OFF,
    REASONS
};

static const char *const reasons[REASONS] = {
    [REASON_ANSWER] = "only the driver has the answer",
    [REASON_GPU] = "it waits for the GPU, or asks about it",
    [REASON_FIRST] = "the first of its kind",
    [REASON_COPY] = "it is synchronous, or its memory is pageable",
    [REASON_CAPTURE] = "a capture is open that it might spoil",
    [REASON_CONTEXT] = "its stream or event is not known to suit it",
    [REASON_OFF] = "shortcuts are off",
};

struct tally {
    const char *name;
    uint64_t queued;
    uint64_t waits;
    int64_t wait_ns;
    int64_t longest_ns;
    uint64_t by_reason[REASONS];
};

bool stats_enabled;
atomic_bool entries_are_watched;
_Atomic uint64_t entry_counts[SYMBOL_COUNT]; // raised by the entry points

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool prints_at_exit;
static struct tally tallies[CALL_LIMIT];
static uint64_t bytes_sent;
static uint64_t bytes_received;
static _Atomic uint64_t bytes_staged;

// The figures are the parent's.
static void stop_in_child(void)
{
    stats_enabled = false;
}

void stats_start(void)
{
    pthread_atfork(NULL, NULL, stop_in_child);
    prints_at_exit = setting_flag(SETTING_STATS, false);
    stats_enabled = trace_start() || prints_at_exit || log_enabled(LOG_TRACE);
    if (stats_enabled)
        entries_are_watched = true;
}

static void trace_call(const struct call *call, int64_t began_ns, int64_t took_ns, CUresult result)
{
    struct trace_event event = {call_traits[call->number].name,
                                call->deferred ? "queued" : "waiting",
                                .start_ns = began_ns,
                                .length_ns = took_ns,
                                .bytes = call->message.size + call->answer.size,
                                .result = result,
                                .correlation = call->thread->correlation & ~CORRELATION_PAGEABLE};
    trace_add(&event);
}

static enum reason reason_for_wait(const struct call *call)
{
    const struct call_traits *traits = &call_traits[call->number];
    if (traits->effect == EFFECT_SYNC && call->number != CALL_cvInstantiate)
        return REASON_GPU;
    if (!may_shortcut() && !call->starts_connection)
        return REASON_OFF;
    if (call->may_defer)
        return call->may_be_captured ? REASON_CAPTURE : REASON_CONTEXT;
    if (call->number == CALL_cvCopy || call->number == CALL_cvCopyBox)
        return REASON_COPY;
    bool goes_by_precedent = call->number == CALL_cvBatch || call->number == CALL_cvCallAndBatch ||
                             call->number == CALL_cvSetAttribute ||
                             call->number == CALL_cuGraphLaunch ||
                             call->number == CALL_cuGraphExecUpdate_v2 ||
                             call->number == CALL_cuGraphExecMemcpyNodeSetParams ||
                             call->number == CALL_cuGraphExecKernelNodeSetParams_v2;
    return traits->remember || traits->is_capturable || goes_by_precedent ? REASON_FIRST
                                                                          : REASON_ANSWER;
}

static const char *usual_reason(const struct tally *tally)
{
    enum reason usual = 0;
    for (enum reason each = 0; each < REASONS; each++)
        usual = tally->by_reason[each] > tally->by_reason[usual] ? each : usual;
    return reasons[usual];
}

void stats_record(const struct call *call, int64_t began_ns, CUresult result)
{
    int64_t took_ns = clock_ns() - began_ns;
    struct tally *tally = &tallies[call->number];
    const char *name = call_traits[call->number].name;
    if (call->deferred)
        log_line(LOG_TRACE, "%s is queued", name);
    else
        log_line(LOG_TRACE, "%s gave %d in %lld us", name, result, took_ns / NS_PER_US);
    pthread_mutex_lock(&lock);
    tally->name = name;
    tally->queued += call->deferred;
    if (!call->deferred) {
        tally->waits++;
        tally->by_reason[reason_for_wait(call)]++;
        tally->wait_ns += took_ns;
        if (took_ns > tally->longest_ns)
            tally->longest_ns = took_ns;
    }
    bytes_sent += call->message.size;
    bytes_received += call->answer.size;
    pthread_mutex_unlock(&lock);
    if (trace_is_on())
        trace_call(call, began_ns, took_ns, result);
}

void stats_count_staged(size_t bytes)
{
    bytes_staged += bytes;
}

static int by_wait(const void *left, const void *right)
{
    int64_t a = ((const struct tally *)left)->wait_ns;
    int64_t b = ((const struct tally *)right)->wait_ns;
    return (a < b) - (a > b);
}

static void print_report(void)
{
    static struct tally sorted[CALL_LIMIT];
    uint64_t calls = 0;
    uint64_t queued = 0;
    uint64_t waits = 0;
    for (size_t i = 0; i < SYMBOL_COUNT; i++)
        calls += entry_counts[i];
    for (size_t i = 0; i < CALL_LIMIT; i++) {
        sorted[i] = tallies[i];
        queued += tallies[i].queued;
        waits += tallies[i].waits;
    }
    qsort(sorted, CALL_LIMIT, sizeof *sorted, by_wait);
    if (connection.remote)
        dprintf(STDERR_FILENO,
                "culvert: %" PRIu64 " of %" PRIu64 " module bytes crossed the link\n",
                connection.remote->image_bytes_sent, connection.remote->image_bytes_offered);
    if (connection.remote && connection.remote->weight_bytes_offered)
        dprintf(STDERR_FILENO,
                "culvert: %" PRIu64 " of %" PRIu64 " hashed bytes of weights crossed the link\n",
                connection.remote->weight_bytes_sent, connection.remote->weight_bytes_offered);
    dprintf(STDERR_FILENO,
            "culvert: process %d: %" PRIu64 " calls, %" PRIu64 " queued, %" PRIu64 " round trips\n"
            "culvert: %" PRIu64 " bytes sent, %" PRIu64 " received, %" PRIu64 " staged\n"
            "culvert: %-32s %12s %12s %12s  %s\n",
            getpid(), calls, queued, waits, bytes_sent, bytes_received, (uint64_t)bytes_staged,
            "slowest waits", "count", "total ms", "longest ms", "why, mostly");
    for (size_t i = 0; i < ROWS_SHOWN && sorted[i].waits; i++)
        dprintf(STDERR_FILENO, "culvert: %-32s %12" PRIu64 " %12.3f %12.3f  %s\n", sorted[i].name,
                sorted[i].waits, (double)sorted[i].wait_ns / NS_PER_MS,
                (double)sorted[i].longest_ns / NS_PER_MS, usual_reason(&sorted[i]));
}

__attribute__((destructor)) static void finish(void)
{
    if (!stats_enabled || !prints_at_exit)
        return;
    pthread_mutex_lock(&lock);
    print_report();
    pthread_mutex_unlock(&lock);
}
