// What a client has to reach a server, from the environment or else from the config file.
#pragma once
#include "base/log.h"
#include "net/auth/token.h"

#define CREDENTIALS_TOKEN_LIMIT 100

struct credentials {
    bool insecure;      // the user consents to a connection that others can read
    size_t token_count; // one for each server's key
    struct token tokens[CREDENTIALS_TOKEN_LIMIT];
};

bool credentials_read(struct credentials *credentials, struct problem *problem);
bool credentials_suffice(const struct credentials *credentials, const struct address *address,
                         struct problem *problem);

// Both of those, unless it is a Unix socket. Fails if they cannot be read, or do not suffice for
// this address.
bool credentials_find(const struct address *address, struct credentials *credentials,
                      struct problem *problem);

bool credentials_use_tls(const struct credentials *credentials, const struct address *address);
