// Which server a command uses, and what a server loads. Failures are logged.
#pragma once
#include <sys/un.h>

#include "cli/options.h"
#include "manager/workers.h"

#define TARGET_ARGUMENTS "[--server ADDR] [--sim]"
#define TARGET_OPTIONS                                                                             \
    "  --server ADDR  use the server at unix:PATH (default: CULVERT_SERVER, else a private one)\n" \
    "  --sim          use a private server with the simulated driver, which needs no GPU\n"

struct target {
    const char *server; // as given; NULL if it was not
    bool sim;
    bool is_private;
    struct sockaddr_un place; // absolute; for a private server, known once it has started
};

// Takes --server or --sim if one comes next.
bool target_option(struct options *options, struct target *target);

// Settles between the options and CULVERT_SERVER. A bad address is a usage error.
void target_choose(const struct command *command, struct target *target);

// Starts the private server, if one was chosen, and sets CULVERT_SERVER.
bool target_open(struct target *target);

// Reads an address and makes its path absolute, since programs change folder.
void address_or_usage_error(const struct command *command, const char *address,
                            struct sockaddr_un *place);

bool backend_choose(bool sim, struct backend *backend);
