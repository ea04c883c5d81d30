#include "base/log.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "base/numbers.h"
#include "base/settings.h"

#define TEXT_LIMIT 1000
#define ESCAPE_BYTES 4

static const char *const level_names[] = {"error", "warn", "info", "debug", "trace", NULL};
static _Atomic int threshold = -1;

bool log_enabled(enum log_level level)
{
    if (atomic_load_explicit(&threshold, memory_order_relaxed) < 0) {
        threshold = LOG_WARN; // in force while a bad value is reported
        threshold = setting_choice(SETTING_LOG, level_names, LOG_WARN);
    }
    return (int)level <= atomic_load_explicit(&threshold, memory_order_relaxed);
}

// C0 controls, DEL, and both bytes of a C1 control in UTF-8.
static bool is_control(const unsigned char *text, size_t at)
{
    if (text[at] == 0xc2)
        return text[at + 1] >= 0x80 && text[at + 1] < 0xa0;
    if (text[at] >= 0x80 && text[at] < 0xa0)
        return at == 0 || text[at - 1] == 0xc2 || text[at - 1] < 0x80;
    return text[at] < ' ' || text[at] == 0x7f;
}

void log_line(enum log_level level, const char *format, ...)
{
    if (!log_enabled(level))
        return;
    int saved_errno = errno;
    unsigned char text[TEXT_LIMIT];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf((char *)text, sizeof text, format, arguments);
    va_end(arguments);

    char line[TEXT_LIMIT * ESCAPE_BYTES + 32];
    size_t size = (size_t)snprintf(line, sizeof line, "culvert: %s: ", level_names[level]);
    for (size_t i = 0; text[i]; i++) {
        if (is_control(text, i))
            size += (size_t)snprintf(line + size, sizeof line - size, "\\x%02x", text[i]);
        else
            line[size++] = (char)text[i];
    }
    line[size++] = '\n';
    while (write(STDERR_FILENO, line, size) < 0 && errno == EINTR)
        ;
    errno = saved_errno;
}
