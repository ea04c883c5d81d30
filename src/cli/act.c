// The commands that act on one client.
#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/common/asking.h"
#include "os/thread.h"

static uint32_t read_id(const struct command *command, const char *text)
{
    if (!text)
        usage_error(command, "no client was named; give an ID from `culvert ps`");
    char *end;
    unsigned long id = strtoul(text, &end, 10);
    if (!isdigit((unsigned char)*text) || *end || !id || id > INT32_MAX)
        usage_error(command, "'%.200s' is not an ID; give a number from `culvert ps`",
                    without_secret(text));
    return (uint32_t)id;
}

static void read_options(struct options *options, struct target *target, enum verb *verb)
{
    bool hold = false;
    while (options_remain(options))
        if (!asking_option(options, target) &&
            !(options->command == &suspend_command && option_flag(options, "--hold", &hold)))
            option_unknown(options);
    if (hold)
        *verb = VERB_HOLD;
}

struct wait {
    struct target target;
    uint32_t id;
};

static void *explain_wait(void *argument)
{
    const struct wait *wait = argument;
    for (bool has_explained = false; !has_explained;) {
        sleep(1);
        struct problem problem;
        struct answer *answer = inquire(wait->target.address.text, VERB_LIST, 0, &problem);
        for (size_t i = 0; answer && i < answer->client_count; i++) {
            const struct client_row *row = &answer_clients(answer)[i];
            if (row->id != wait->id || strcmp(row->state, "waiting for room") != 0)
                continue;
            log_warn("client %u waits until its GPU has %" PRIu64
                     " MiB free; end or suspend another "
                     "program there. The order stands if you stop waiting",
                     row->id, row->saved / MIB);
            has_explained = true;
        }
        free(answer);
    }
    return NULL;
}

static int act(const struct command *command, enum verb verb, char **arguments)
{
    struct target target = {0};
    struct options options = {command, arguments};
    read_options(&options, &target, &verb);
    uint32_t id = read_id(command, *options.rest++);
    read_options(&options, &target, &verb);
    options_expect_end(&options);
    if (!asking_prepare(command, &target))
        return EXIT_FAILURE;
    static struct wait wait;
    wait = (struct wait){target, id};
    if (verb == VERB_RESUME)
        thread_start("culvert-wait", explain_wait, &wait);
    struct problem problem;
    struct answer *answer = inquire(target.address.text, verb, id, &problem);
    if (!answer)
        log_error("%s", problem.text);
    int status = answer ? EXIT_SUCCESS : EXIT_FAILURE;
    free(answer);
    return status;
}

static int run_kill(char **arguments)
{
    return act(&kill_command, VERB_KILL, arguments);
}

static int run_suspend(char **arguments)
{
    return act(&suspend_command, VERB_SUSPEND, arguments);
}

static int run_resume(char **arguments)
{
    return act(&resume_command, VERB_RESUME, arguments);
}

const struct command kill_command = {
    .name = "kill",
    .arguments = ASKING_ARGUMENTS " ID",
    .summary = "End a client's worker, which frees its GPU memory and fails its later calls",
    .options = ASKING_OPTIONS,
    .run = run_kill,
};

const struct command suspend_command = {
    .name = "suspend",
    .arguments = ASKING_ARGUMENTS " [--hold] ID",
    .summary = "Move a client's GPU state to host memory until its next call",
    .options = ASKING_OPTIONS "  --hold         have its calls wait until `culvert resume`\n",
    .run = run_suspend,
};

const struct command resume_command = {
    .name = "resume",
    .arguments = ASKING_ARGUMENTS " ID",
    .summary = "Put a suspended client back on the GPU",
    .options = ASKING_OPTIONS,
    .run = run_resume,
};
