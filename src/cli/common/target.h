// Which server a command uses, and what a server loads. Failures are logged.
#pragma once
#include <sys/un.h>

#include "cli/common/options.h"
#include "server/state/workers.h"

#define TARGET_ARGUMENTS "[--server ADDR] [--token-file FILE] [--insecure] [--sim]"
#define TARGET_OPTIONS                                                                             \
    "  --server ADDR  use the server at unix:PATH, tls://HOST:PORT, tcp://HOST:PORT or\n"          \
    "                 vsock:CID:PORT, or one with room from a list with commas (default:\n"        \
    "                 CULVERT_SERVER, else ~/.config/culvert/config, else a private one)\n"        \
    "  --token-file FILE\n"                                                                        \
    "                 read the token from FILE (default: CULVERT_TOKEN, CULVERT_TOKEN_FILE,\n"     \
    "                 else the config file)\n"                                                     \
    "  --insecure     allow tcp:// beyond loopback, and use vsock without TLS\n"                   \
    "  --sim          use a private server with the simulated driver, which needs no GPU\n"

struct target {
    const char *server; // as given; NULL if it was not
    const char *token_file;
    bool insecure;
    bool sim;
    bool is_private;
    bool has_several;
    char servers[SERVER_LIST_BYTES]; // as CULVERT_SERVER will have them
    struct address
        address; // one of those, remote if any is; for a private server, known once it has started
    struct sockaddr_un place; // for a Unix socket
};

// Takes one of TARGET_OPTIONS if one comes next.
bool target_option(struct options *options, struct target *target);

// Settles between the options, CULVERT_SERVER and the config file. A bad address is a usage error.
void target_choose(const struct command *command, struct target *target);

// Starts the private server, if one was chosen, and sets CULVERT_SERVER and the rest.
bool target_open(struct target *target);

// Reads an address and makes its path absolute, since programs change folder.
void address_or_usage_error(const struct command *command, const char *text, enum address_use use,
                            struct address *address);

// The same for a list, which it spells again.
void servers_or_usage_error(const struct command *command, const char *text,
                            char servers[SERVER_LIST_BYTES]);

// Where `culvert serve` listens unless it is told otherwise.
void default_socket(const struct command *command, char folder[PATH_MAX], struct address *place);

// Passes --token-file and --insecure on to the gateways that this process's descendants start.
bool credentials_export(const char *token_file, bool insecure);

bool backend_choose(bool sim, struct backend *backend);
