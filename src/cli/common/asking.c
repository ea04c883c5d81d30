#include "cli/common/asking.h"

#include <stdio.h>

#include "base/log.h"

bool asking_option(struct options *options, struct target *target)
{
    return option_text(options, "--server", &target->server) ||
           option_text(options, "--token-file", &target->token_file) ||
           option_flag(options, "--insecure", &target->insecure);
}

bool asking_prepare(const struct command *command, struct target *target)
{
    target_choose(command, target);
    if (target->has_several)
        usage_error(command, "each server has its own clients; give --server one of %.600s",
                    target->servers);
    if (target->is_private) {
        char folder[PATH_MAX];
        default_socket(command, folder, &target->address);
        target->is_private = false;
    }
    return credentials_export(target->token_file, target->insecure);
}

struct answer *ask(const struct command *command, struct target *target, enum verb verb,
                   uint32_t client)
{
    if (!asking_prepare(command, target))
        return NULL;
    struct problem problem;
    struct answer *answer = inquire(target->address.text, verb, client, &problem);
    if (!answer)
        log_error("%s", problem.text);
    return answer;
}
