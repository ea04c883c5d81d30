#include "cli/doctor/findings.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/text.h"

#define COLUMNS "%-8s%-15s"

static unsigned failures;

__attribute__((format(printf, 4, 0))) static void
print_finding(const char *verdict, const char *check, const char *remedy, const char *format,
              va_list arguments)
{
    char text[1500];
    vsnprintf(text, sizeof text, format, arguments);
    printf(COLUMNS, verdict, check);
    text_print(stdout, text, TEXT_PLAIN);
    putchar('\n');
    if (remedy) {
        printf(COLUMNS "remedy: ", "", "");
        text_print(stdout, remedy, TEXT_PLAIN);
        putchar('\n');
    }
    fflush(stdout);
}

void found_ok(const char *check, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_finding("ok", check, NULL, format, arguments);
    va_end(arguments);
}

void found_warning(const char *check, const char *remedy, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_finding("warning", check, remedy, format, arguments);
    va_end(arguments);
}

void found_ok_unless(bool worrying, const char *check, const char *remedy, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_finding(worrying ? "warning" : "ok", check, worrying ? remedy : NULL, format, arguments);
    va_end(arguments);
}

void found_detail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_finding("", "", NULL, format, arguments);
    va_end(arguments);
}

bool found_failure(const char *check, const char *remedy, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_finding("FAILED", check, remedy, format, arguments);
    va_end(arguments);
    failures++;
    return false;
}

unsigned failures_found(void)
{
    return failures;
}
