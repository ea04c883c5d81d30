// What a client has to reach a server, from the environment or else from the config file.
#pragma once
#include "access/token.h"
#include "base/problem.h"

struct credentials {
    bool has_token;
    bool insecure; // the user consents to a connection that others can read
    struct token token;
};

// Fails if they cannot be read, or do not suffice for this address.
bool credentials_find(const struct address *address, struct credentials *credentials,
                      struct problem *problem);

bool credentials_use_tls(const struct credentials *credentials, const struct address *address);
