// The trace is a JSON array without its closing bracket, which Perfetto and Chrome allow. So
// several processes can append to one file, and a crash leaves it readable.
#include "client/rpc/trace.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/handle_map.h"
#include "base/log.h"
#include "base/numbers.h"
#include "base/settings.h"
#include "base/text.h"

#define BUFFER_BYTES (64 * KIB)
#define NAME_BYTES (2 * KIB)
#define EVENT_BYTES (NAME_BYTES + KIB)
#define FIRST_STREAM_TRACK 1000000000 // above every thread's id

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int file = -1;
static int process;
static char buffer[BUFFER_BYTES];
static size_t size;
static struct handle_map named_tracks;
static bool exiting;

#define APPEND(...) (size += (size_t)snprintf(buffer + size, sizeof buffer - size, __VA_ARGS__))

// What is in the buffer is the parent's to write.
static void stop_in_child(void)
{
    file = -1;
}

bool trace_start(void)
{
    char path[PATH_MAX];
    if (!setting_text(SETTING_TRACE, path, sizeof path))
        return false;
    pthread_atfork(NULL, NULL, stop_in_child);
    process = getpid();
    file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (file < 0)
        log_warn("cannot write the trace to %s: %m; choose another file", path);
    else if (lseek(file, 0, SEEK_END) == 0)
        APPEND("[\n");
    return file >= 0;
}

bool trace_is_on(void)
{
    return file >= 0;
}

static void flush(void)
{
    if (size && write(file, buffer, size) != (ssize_t)size)
        log_once(LOG_WARN, "the trace is incomplete: %m");
    size = 0;
}

static uint64_t track_of(const struct trace_event *event)
{
    static _Thread_local uint64_t thread;
    if (!event->is_on_gpu)
        return thread ? thread : (thread = (uint64_t)syscall(SYS_gettid));
    uint64_t track = FIRST_STREAM_TRACK + (uint64_t)event->stream;
    if (!handle_map_get(&named_tracks, track) && handle_map_put(&named_tracks, track, buffer))
        APPEND(
            "{\"name\":\"thread_name\",\"cat\":\"track\",\"ph\":\"M\",\"pid\":%d,\"tid\":%" PRIu64
            ",\"args\":{\"name\":\"GPU stream %u\"}},\n",
            process, track, event->stream);
    return track;
}

void trace_add(const struct trace_event *event)
{
    char name[NAME_BYTES];
    text_escape(event->name, TEXT_JSON, name, sizeof name);
    pthread_mutex_lock(&lock);
    uint64_t track = track_of(event);
    // Whole numbers only, since the program's locale may write a decimal comma.
    APPEND("{\"name\":\"%s\",\"cat\":\"%s\",\"ph\":\"X\",\"pid\":%d,\"tid\":%" PRIu64 ","
           "\"ts\":%lld.%03lld,\"dur\":%lld.%03lld,"
           "\"args\":{\"result\":%d,\"bytes\":%" PRIu64 ",\"correlation\":%u}},\n",
           name, event->category, process, track, event->start_ns / NS_PER_US,
           event->start_ns % NS_PER_US, event->length_ns / NS_PER_US, event->length_ns % NS_PER_US,
           event->result, event->bytes, event->correlation);
    if (exiting || size > sizeof buffer - EVENT_BYTES)
        flush();
    pthread_mutex_unlock(&lock);
}

__attribute__((destructor)) static void finish(void)
{
    if (!trace_is_on())
        return;
    pthread_mutex_lock(&lock);
    exiting = true;
    flush();
    pthread_mutex_unlock(&lock);
}
