#include "server/state/child_log.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "server/state/run_folder.h"

#define PERIOD_NS (10 * NS_PER_S)
#define LINES_IN_PERIOD 500 // enough for a sanitizer's report
#define READS_AT_ONCE 64    // a pipe's worth, so that a flood lets the loop turn

static void pass_on(struct child_log *log, const char *line)
{
    enum log_level level = log_read_level(&line);
    if (clock_ns() >= log->period_ends) {
        log->period_ends = clock_ns() + PERIOD_NS;
        log->lines = 0;
    }
    if (!*line || !log_enabled(level))
        return;
    if (!log->tenant)
        log_line(level, "%s", line);
    else if (++log->lines <= LINES_IN_PERIOD)
        log_line(level, "tenant %s: %s", log->tenant, line);
    else if (log->lines == LINES_IN_PERIOD + 1)
        log_warn(
            "the processes of tenant %s write too much, so their lines are left out for a while",
            log->tenant);
}

void child_log_read(struct child_log *log)
{
    const size_t room = sizeof log->partial - 1;
    ssize_t got;
    for (int i = 0; i < READS_AT_ONCE &&
                    (got = read(log->ends[0], log->partial + log->size, room - log->size)) > 0;
         i++) {
        char *line = log->partial;
        char *end = line + log->size + got;
        for (char *next; (next = memchr(line, '\n', (size_t)(end - line))); line = next + 1) {
            *next = '\0';
            pass_on(log, line);
        }
        log->size = (size_t)(end - line);
        memmove(log->partial, line, log->size);
        if (log->size == room) {
            pass_on(log, log->partial);
            log->size = 0;
        }
    }
}

static void on_readable(int descriptor, short events, void *log)
{
    (void)descriptor, (void)events;
    child_log_read(log);
}

bool child_log_open(struct child_log *log, const char *tenant)
{
    char name[128];
    snprintf(name, sizeof name, "%s.log", tenant ? tenant : "+gateways");
    *log = (struct child_log){.tenant = tenant};
    return run_pipe_open(name, log->ends) && loop_watch(log->ends[0], on_readable, log);
}
