#include "base/log.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/numbers.h"
#include "base/text.h"

#define TEXT_LIMIT 1000
#define ESCAPE_BYTES 4
#define LINE_START "culvert: %s: "

static const char *const level_names[] = {"error", "warn", "info", "debug", "trace"};

void (*log_sink)(enum log_level level, const char *line);

enum log_level log_read_level(const char **line)
{
    for (enum log_level level = 0; level < COUNT_OF(level_names); level++) {
        char start[32];
        size_t length = (size_t)snprintf(start, sizeof start, LINE_START, level_names[level]);
        if (strncmp(*line, start, length) == 0) {
            *line += length;
            return level;
        }
    }
    return LOG_WARN;
}

static void write_line(enum log_level level, const char *text)
{
    char line[TEXT_LIMIT * ESCAPE_BYTES + 32];
    size_t size = (size_t)snprintf(line, sizeof line, LINE_START, level_names[level]);
    size += text_escape(text, TEXT_PLAIN, line + size, sizeof line - size - 1);
    line[size++] = '\n';
    line[size] = '\0';
    if (log_sink)
        log_sink(level, line);
    while (!log_sink && write(STDERR_FILENO, line, size) < 0 && errno == EINTR)
        ;
}

// The settings log their mistakes, so this one is read without them.
static enum log_level read_threshold(void)
{
    const char *value = getenv(LOG_VARIABLE);
    char word[sizeof "error" + 1] = "";
    int end = 0;
    if (!value || sscanf(value, "%6s %n", word, &end) != 1)
        return LOG_WARN;
    for (enum log_level level = 0; level < COUNT_OF(level_names); level++)
        if (strcasecmp(word, level_names[level]) == 0 && !value[end])
            return level;
    char text[TEXT_LIMIT];
    snprintf(text, sizeof text, LOG_VARIABLE "=%s is ignored: set it to " LOG_LEVELS, value);
    write_line(LOG_WARN, text);
    return LOG_WARN;
}

bool log_enabled(enum log_level level)
{
    static _Atomic int threshold = -1;
    if (atomic_load_explicit(&threshold, memory_order_relaxed) < 0)
        threshold = (int)read_threshold();
    return (int)level <= atomic_load_explicit(&threshold, memory_order_relaxed);
}

void log_line(enum log_level level, const char *format, ...)
{
    if (!log_enabled(level))
        return;
    int saved_errno = errno;
    char text[TEXT_LIMIT];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    write_line(level, text);
    errno = saved_errno;
}

bool problem_set(struct problem *problem, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem->text, sizeof problem->text, format, arguments);
    va_end(arguments);
    return false;
}
