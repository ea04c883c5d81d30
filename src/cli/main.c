#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/settings.h"
#include "cli/common/command.h"
#include "cli/common/local_driver.h"
#include "protocol/address.h"
#include "protocol/greeting.h"

static const struct command *const commands[] = {
    &run_command,    &serve_command, &ps_command,  &top_command,    &kill_command, &suspend_command,
    &resume_command, &token_command, &cdi_command, &doctor_command, &bench_command};

static void print_help(void)
{
    puts("Usage: culvert COMMAND [OPTION]...\n\n"
         "Runs CUDA programs in processes that have no GPU, by forwarding their driver calls.\n\n"
         "Commands:");
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        printf("  %s %s\n      %s\n", commands[i]->name, commands[i]->arguments,
               commands[i]->summary);
    puts("\n`culvert COMMAND --help` explains a command; `culvert --version` gives the version.\n\n"
         "Settings, from the environment:");
    for (size_t i = 0; i < SETTING_COUNT; i++)
        printf("  %s=%s\n      %s\n", settings[i].name, settings[i].values, settings[i].help);
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        log_error("no command was given; try `culvert run -- PROGRAM`, or see `culvert --help`");
        return EXIT_USAGE;
    }
    const char *word = argv[1];
    if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "help") == 0) {
        print_help();
        return EXIT_SUCCESS;
    }
    if (strcmp(word, "--version") == 0) {
        printf("culvert " CULVERT_VERSION " (protocol %u)\n", PROTOCOL_VERSION);
        return EXIT_SUCCESS;
    }
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (strcmp(word, commands[i]->name) != 0)
            continue;
        if (commands[i] != &run_command)
            leave_client_environment(argv);
        return commands[i]->run(argv + 2);
    }
    log_error("unknown %s '%s'; see `culvert --help`", *word == '-' ? "option" : "command",
              without_secret(word));
    return EXIT_USAGE;
}
