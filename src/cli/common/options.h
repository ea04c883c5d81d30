// Reading a command's options. A mistake is logged and ends the program with EXIT_USAGE.
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "cli/common/command.h"

struct options {
    const struct command *command;
    char **rest; // ends in NULL
};

// Whether an option comes next. Answers --help, and steps over the "--" that ends the options.
bool options_remain(struct options *options);

// Each takes the next option if it has this name. A value follows after a space or "=".
bool option_flag(struct options *options, const char *name, bool *flag);
bool option_text(struct options *options, const char *name, const char **text);
bool option_number(struct options *options, const char *name, unsigned least, unsigned most,
                   unsigned *number);
bool option_size(struct options *options, const char *name, uint64_t *bytes);
bool option_duration(struct options *options, const char *name, int64_t most_ns, int64_t *ns);

_Noreturn void option_unknown(const struct options *options);

// For a command that takes only options.
void options_expect_end(const struct options *options);

__attribute__((format(printf, 2, 3))) _Noreturn void usage_error(const struct command *command,
                                                                 const char *format, ...);
