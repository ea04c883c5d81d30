#include "cli/common/options.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/quantities.h"
#include "protocol/address.h"

void usage_error(const struct command *command, const char *format, ...)
{
    char problem[800];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem, sizeof problem, format, arguments);
    va_end(arguments);
    log_error("%s (see `culvert %s --help`)", problem, command->name);
    exit(EXIT_USAGE);
}

bool options_remain(struct options *options)
{
    const char *next = *options->rest;
    if (!next || next[0] != '-')
        return false;
    if (strcmp(next, "--") == 0) {
        options->rest++;
        return false;
    }
    if (strcmp(next, "--help") == 0 || strcmp(next, "-h") == 0) {
        const struct command *command = options->command;
        printf("Usage: culvert %s %s\n\n%s.\n\nOptions:\n%s", command->name, command->arguments,
               command->summary, command->options);
        exit(EXIT_SUCCESS);
    }
    return true;
}

// What follows the name in the next option: "" or "=VALUE". NULL if it has another name.
static const char *after_name(const struct options *options, const char *name)
{
    const char *next = *options->rest;
    size_t length = strcspn(next, "=");
    return length == strlen(name) && strncmp(next, name, length) == 0 ? next + length : NULL;
}

bool option_flag(struct options *options, const char *name, bool *flag)
{
    const char *tail = after_name(options, name);
    if (!tail)
        return false;
    if (*tail)
        usage_error(options->command, "%s takes no value", name);
    options->rest++;
    *flag = true;
    return true;
}

bool option_text(struct options *options, const char *name, const char **text)
{
    const char *tail = after_name(options, name);
    if (!tail)
        return false;
    const char *value = *tail ? tail + 1 : *++options->rest;
    if (!value || !*value || (!*tail && strncmp(value, "--", 2) == 0))
        usage_error(options->command, "%s needs a value", name);
    options->rest++;
    *text = value;
    return true;
}

bool option_number(struct options *options, const char *name, unsigned least, unsigned most,
                   unsigned *number)
{
    const char *text;
    if (!option_text(options, name, &text))
        return false;
    char *end;
    unsigned long value = strtoul(text, &end, 10);
    if (!isdigit((unsigned char)*text) || *end || value < least || value > most)
        usage_error(options->command, "%s needs a whole number from %u to %u, not '%s'", name,
                    least, most, text);
    *number = (unsigned)value;
    return true;
}

bool option_size(struct options *options, const char *name, uint64_t *bytes)
{
    const char *text;
    if (!option_text(options, name, &text))
        return false;
    if (!size_parse(text, bytes))
        usage_error(options->command, "%s needs a size such as 512m or 8GiB, not '%s'", name, text);
    return true;
}

bool option_duration(struct options *options, const char *name, int64_t most_ns, int64_t *ns)
{
    const char *text;
    if (!option_text(options, name, &text))
        return false;
    if (!duration_parse(text, ns) || *ns > most_ns)
        usage_error(options->command,
                    "%s needs a duration such as 60s or 5m, of at most %g hours, not '%s'", name,
                    (double)most_ns / NS_PER_S / 3600, text);
    return true;
}

void option_unknown(const struct options *options)
{
    usage_error(options->command, "unknown option '%s'", without_secret(*options->rest));
}

void options_expect_end(const struct options *options)
{
    if (*options->rest)
        usage_error(options->command, "unexpected argument '%s'", without_secret(*options->rest));
}
