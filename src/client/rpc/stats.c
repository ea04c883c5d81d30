#include "client/rpc/stats.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/settings.h"
#include "tables/symbols.h"

#define ROWS_SHOWN 12
#define TRACE_BUFFER_BYTES (64 * KIB)
#define TRACE_EVENT_LIMIT 320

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
_Atomic uint64_t entry_counts[SYMBOL_COUNT]; // raised by the entry points

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool prints_at_exit;
static struct tally tallies[CALL_LIMIT];
static uint64_t bytes_sent;
static uint64_t bytes_received;
static _Atomic uint64_t bytes_staged;
static int trace_file = -1;
static char trace_buffer[TRACE_BUFFER_BYTES];
static size_t trace_size;
static bool exiting;

// The trace is a JSON array without its closing bracket, which Perfetto and Chrome allow. So
// several processes can append to one file, and a crash leaves it readable.
static void open_trace(const char *path)
{
    trace_file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (trace_file < 0)
        log_warn("cannot write the trace to %s: %m; choose another file", path);
    else if (lseek(trace_file, 0, SEEK_END) == 0)
        trace_size = (size_t)snprintf(trace_buffer, sizeof trace_buffer, "[\n");
}

// The figures are the parent's.
static void stop_in_child(void)
{
    stats_enabled = false;
}

void stats_start(void)
{
    pthread_atfork(NULL, NULL, stop_in_child);
    char path[PATH_MAX];
    if (setting_text(SETTING_TRACE, path, sizeof path))
        open_trace(path);
    prints_at_exit = setting_flag(SETTING_STATS, false);
    stats_enabled = prints_at_exit || trace_file >= 0 || log_enabled(LOG_TRACE);
}

static void flush_trace(void)
{
    if (trace_size && write(trace_file, trace_buffer, trace_size) != (ssize_t)trace_size)
        log_once(LOG_WARN, "the trace is incomplete: %m");
    trace_size = 0;
}

static void trace(const struct call *call, int64_t began_ns, int64_t took_ns, CUresult result)
{
    static _Thread_local long thread;
    static int process;
    if (!thread) {
        thread = syscall(SYS_gettid);
        process = getpid();
    }
    // Whole numbers only, since the program's locale may write a decimal comma.
    trace_size += (size_t)snprintf(
        trace_buffer + trace_size, TRACE_EVENT_LIMIT,
        "{\"name\":\"%s\",\"cat\":\"%s\",\"ph\":\"X\",\"pid\":%d,\"tid\":%ld,"
        "\"ts\":%lld.%03lld,\"dur\":%lld.%03lld,\"args\":{\"result\":%d,\"bytes\":%zu}},\n",
        call_traits[call->number].name, call->deferred ? "queued" : "waiting", process, thread,
        began_ns / NS_PER_US, began_ns % NS_PER_US, took_ns / NS_PER_US, took_ns % NS_PER_US,
        result, call->message.size + call->answer.size);
    if (exiting || trace_size > sizeof trace_buffer - TRACE_EVENT_LIMIT)
        flush_trace();
}

static enum reason reason_for_wait(const struct call *call)
{
    const struct call_traits *traits = &call_traits[call->number];
    if (traits->effect == EFFECT_SYNC)
        return REASON_GPU;
    if (!may_shortcut())
        return REASON_OFF;
    if (call->may_defer)
        return call->may_be_captured ? REASON_CAPTURE : REASON_CONTEXT;
    if (call->number == CALL_cvCopy || call->number == CALL_cvCopyBox)
        return REASON_COPY;
    bool goes_by_precedent = call->number == CALL_cvBatch || call->number == CALL_cvSetAttribute ||
                             call->number == CALL_cuGraphLaunch ||
                             call->number == CALL_cuGraphExecUpdate_v2 ||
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
    if (trace_file >= 0)
        trace(call, began_ns, took_ns, result);
    pthread_mutex_unlock(&lock);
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
    if (!stats_enabled)
        return;
    pthread_mutex_lock(&lock);
    exiting = true;
    flush_trace();
    if (prints_at_exit)
        print_report();
    pthread_mutex_unlock(&lock);
}
