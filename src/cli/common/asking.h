// What the commands that ask a running server have in common.
#pragma once
#include "cli/common/target.h"
#include "protocol/answer.h"

#define ASKING_ARGUMENTS "[--server ADDR] [--token-file FILE] [--insecure]"
#define ASKING_OPTIONS                                                                             \
    "  --server ADDR  ask the server at unix:PATH, tls://HOST:PORT, tcp://HOST:PORT or\n"          \
    "                 vsock:CID:PORT (default: CULVERT_SERVER, else the one in\n"                  \
    "                 ~/.config/culvert/config, else the default socket of `culvert serve`)\n"     \
    "  --token-file FILE\n"                                                                        \
    "                 read the token from FILE (default: CULVERT_TOKEN, CULVERT_TOKEN_FILE,\n"     \
    "                 else the config file)\n"                                                     \
    "  --insecure     allow tcp:// beyond loopback, and use vsock without TLS\n"

// Takes one of ASKING_OPTIONS if one comes next.
bool asking_option(struct options *options, struct target *target);

// Settles the target's address, which is never a private server's. Logs any failure.
bool asking_prepare(const struct command *command, struct target *target);

// The same, and then the inquiry. The caller frees the answer.
struct answer *ask(const struct command *command, struct target *target, enum verb verb,
                   uint32_t client);
