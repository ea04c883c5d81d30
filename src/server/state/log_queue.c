#include "server/state/log_queue.h"

#include <ctype.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "base/numbers.h"
#include "os/thread.h"
#include "server/state/loop.h"

#define QUEUE_BYTES MIB
#define PROMPT_NS (2 * NS_PER_MS) // a line is usually out before the client hears of its subject
#define LAST_WAIT_NS NS_PER_S
#define REPEAT_PERIOD_NS (10 * NS_PER_S)
#define REPEATS_IN_PERIOD 20
#define KINDS 256

struct line {
    struct line *next;
    int descriptor;
    size_t size;
    char text[];
};

// Lines that differ only in their numbers.
struct kind {
    uint64_t hash;
    unsigned count; // in this period
    char sample[200];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // guards all below
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct line *oldest, **end = &oldest;
static size_t queued_bytes;
static size_t dropped;
static struct kind kinds[KINDS];
static int64_t period_ends;
static bool has_repeats;

static void append(int descriptor, const char *text)
{
    size_t size = strlen(text);
    struct line *line = queued_bytes + size <= QUEUE_BYTES ? malloc(sizeof *line + size) : NULL;
    if (!line) {
        dropped++;
        return;
    }
    *line = (struct line){NULL, descriptor, size};
    memcpy(line->text, text, size);
    queued_bytes += size;
    *end = line;
    end = &line->next;
    pthread_cond_broadcast(&changed);
}

static void write_whole(const struct line *line)
{
    for (size_t done = 0; done < line->size;) {
        ssize_t written = write(line->descriptor, line->text + done, line->size - done);
        if (written < 0 && errno != EINTR && errno != EAGAIN)
            return;
        if (written < 0)
            poll(&(struct pollfd){line->descriptor, POLLOUT, 0}, 1, -1);
        done += written > 0 ? (size_t)written : 0;
    }
}

static _Noreturn void *write_lines(void *unused)
{
    (void)unused;
    for (pthread_mutex_lock(&lock);;) {
        while (!oldest)
            pthread_cond_wait(&changed, &lock);
        struct line *line = oldest;
        pthread_mutex_unlock(&lock);
        write_whole(line);
        pthread_mutex_lock(&lock);
        if (!(oldest = line->next))
            end = &oldest;
        queued_bytes -= line->size;
        free(line);
        if (dropped && !oldest) {
            char text[100];
            snprintf(text, sizeof text,
                     "culvert: warn: %zu lines are lost: the log's reader was too slow\n", dropped);
            dropped = 0;
            append(STDERR_FILENO, text);
        }
        pthread_cond_broadcast(&changed);
    }
}

static void await_writer(int64_t longest_ns)
{
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    int64_t nanoseconds = limit.tv_nsec + longest_ns;
    limit = (struct timespec){limit.tv_sec + nanoseconds / NS_PER_S, nanoseconds % NS_PER_S};
    while (oldest && pthread_cond_timedwait(&changed, &lock, &limit) == 0)
        ;
}

static void add(int descriptor, const char *text)
{
    bool is_behind = oldest;
    append(descriptor, text);
    if (!is_behind)
        await_writer(PROMPT_NS);
}

static void sum_up(struct kind *kind)
{
    char text[sizeof kind->sample + 64];
    if (kind->count > REPEATS_IN_PERIOD) {
        snprintf(text, sizeof text, "culvert: warn: %u more lines like this one: %s\n",
                 kind->count - REPEATS_IN_PERIOD, kind->sample);
        append(STDERR_FILENO, text);
    }
    kind->count = 0;
}

static void end_period(int64_t now)
{
    for (size_t i = 0; i < KINDS; i++)
        sum_up(&kinds[i]);
    has_repeats = false;
    period_ends = now + REPEAT_PERIOD_NS;
}

static bool is_repeat(const char *line)
{
    if (clock_ns() >= period_ends)
        end_period(clock_ns());
    uint64_t hash = 0;
    for (const char *at = line; *at; at++)
        hash = isdigit((unsigned char)*at) ? hash : hash_word(hash, (uint8_t)*at);
    struct kind *kind = &kinds[hash % KINDS];
    if (kind->hash != hash)
        sum_up(kind);
    kind->hash = hash;
    if (++kind->count <= REPEATS_IN_PERIOD)
        return false;
    log_read_level(&line);
    snprintf(kind->sample, sizeof kind->sample, "%.*s", (int)strcspn(line, "\n"), line);
    return has_repeats = true;
}

static void take_line(enum log_level level, const char *line)
{
    pthread_mutex_lock(&lock);
    if (level > LOG_WARN || !is_repeat(line))
        add(STDERR_FILENO, line);
    pthread_mutex_unlock(&lock);
}

void log_queue_open(void)
{
    if (thread_start("culvert-log", write_lines, NULL))
        log_sink = take_line;
    else
        log_warn("a slow reader of this log can stall the server: it cannot start a thread; raise "
                 "`ulimit -u`");
}

void log_queue_step(void)
{
    pthread_mutex_lock(&lock);
    if (has_repeats && clock_ns() >= period_ends)
        end_period(clock_ns());
    loop_wake_by(has_repeats ? period_ends : NEVER);
    pthread_mutex_unlock(&lock);
}

void log_queue_close(void)
{
    pthread_mutex_lock(&lock);
    end_period(clock_ns());
    await_writer(LAST_WAIT_NS);
    pthread_mutex_unlock(&lock);
}

void announce(const char *format, ...)
{
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    pthread_mutex_lock(&lock);
    if (log_sink)
        add(STDOUT_FILENO, text);
    else
        dprintf(STDOUT_FILENO, "%s", text);
    pthread_mutex_unlock(&lock);
}
