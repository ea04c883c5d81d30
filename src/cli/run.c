// `culvert run` becomes the program, so its status, its signals and its terminal need no relay.
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/settings.h"
#include "cli/ava.h"
#include "cli/common/program_environment.h"
#include "cli/common/target.h"

// As env(1) has them.
#define EXIT_CULVERT_FAILED 125
#define EXIT_CANNOT_EXECUTE 126
#define EXIT_NOT_FOUND 127

// Every process of the program appends its events. The format lets the array stay unclosed.
static bool start_trace(const char *path)
{
    static const char opening[] = "[\n";
    char absolute[PATH_MAX];
    int file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    bool started = file >= 0 && write(file, opening, strlen(opening)) == (ssize_t)strlen(opening) &&
                   realpath(path, absolute) &&
                   setenv(settings[SETTING_TRACE].name, absolute, true) == 0;
    if (!started)
        log_error("cannot write the trace to '%s': %s; choose another file", path, strerror(errno));
    if (file >= 0)
        close(file);
    return started;
}

static int execute(char **program)
{
    execvp(program[0], program);
    bool missing = errno == ENOENT;
    log_error("cannot run '%s': %s; %s", program[0], strerror(errno),
              missing ? "check its name and PATH" : "check that it is an executable file");
    return missing ? EXIT_NOT_FOUND : EXIT_CANNOT_EXECUTE;
}

static int run(char **arguments)
{
    struct options options = {&run_command, arguments};
    struct target target = {0};
    const char *trace = NULL;
    const char *memory = NULL;
    const char *guest_config = NULL;
    uint64_t bytes;
    bool stats = false;
    while (options_remain(&options))
        if (!target_option(&options, &target) && !option_flag(&options, "--stats", &stats) &&
            !option_text(&options, "--trace", &trace) &&
            !option_text(&options, "--config", &guest_config) &&
            !option_text(&options, "--memory", &memory))
            option_unknown(&options);
    if (!*options.rest)
        usage_error(&run_command, "no program was given; write `culvert run -- PROGRAM`");
    if (memory && !memory_limit_parse(memory, &bytes))
        usage_error(&run_command, "--memory '%.60s' is " MEMORY_LIMIT_FLAW, memory);
    if (guest_config && !ava_apply(&run_command, guest_config, &target, &memory))
        return EXIT_CULVERT_FAILED;
    target_choose(&run_command, &target);

    if ((trace && !start_trace(trace)) || !target_open(&target) || !program_environment_set())
        return EXIT_CULVERT_FAILED;
    char job[64];
    snprintf(job, sizeof job, "%d-%lld", getpid(), (long long)clock_ns());
    if (!getenv("SLURM_JOB_ID"))
        setenv(settings[SETTING_JOB].name, job, false);
    if (memory)
        setenv(settings[SETTING_MEMORY].name, memory, true);
    if (stats)
        setenv(settings[SETTING_STATS].name, "1", true);
    return execute(options.rest);
}

const struct command run_command = {
    .name = "run",
    .arguments = TARGET_ARGUMENTS
    " [--memory SIZE]\n"
    "        [--config FILE] [--stats] [--trace FILE] -- PROGRAM [ARGUMENT]...",
    .summary = "Run a program, and the processes it starts, through culvert",
    .options = TARGET_OPTIONS
    "  --memory SIZE  let each process hold at most this much GPU memory, such as 8GiB\n"
    "  --config FILE  take the server and the memory from an AvA guest.conf\n"
    "  --stats        print calls, round trips, bytes and the slowest waits at exit\n"
    "  --trace FILE   write a timeline of the calls and the GPU's work, for Perfetto\n",
    .run = run,
};
