// The commands of the culvert program.
#pragma once

#define EXIT_USAGE 2

struct command {
    const char *name;
    const char *arguments;
    const char *summary;
    const char *options; // lines of help
    int (*run)(char **arguments);
};

extern const struct command run_command;
extern const struct command serve_command;
extern const struct command doctor_command;
extern const struct command bench_command;
