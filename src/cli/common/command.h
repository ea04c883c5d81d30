// The commands of the culvert program.
#pragma once

#define EXIT_USAGE 2

#define STATE_OPTION                                                                               \
    "  --state DIR    the folder with the key, tokens and caches (default: CULVERT_STATE, else\n"  \
    "                 /var/lib/culvert for root and ~/.local/state/culvert for others)\n"

struct command {
    const char *name;
    const char *arguments;
    const char *summary;
    const char *options; // lines of help
    int (*run)(char **arguments);
};

extern const struct command run_command;
extern const struct command serve_command;
extern const struct command ps_command;
extern const struct command top_command;
extern const struct command kill_command;
extern const struct command suspend_command;
extern const struct command resume_command;
extern const struct command token_command;
extern const struct command cdi_command;
extern const struct command doctor_command;
extern const struct command bench_command;
