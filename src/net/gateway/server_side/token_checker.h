// A small process beside each server-side gateway. It alone reads the token file, which the gateway
// must not see, and it ends the gateway when the token is revoked or expires. It needs no manager.
#pragma once
#include "net/auth/handover.h"

struct token_verdict {
    struct problem cause; // for the log; empty if the token is valid
    char refusal[160];
    char id[TOKEN_ID_BYTES];
    char tenant[TENANT_BYTES];
    uint64_t memory;
};

// Call it before the process has any secret or thread. Returns the socket to the checker, which
// becomes readable when the session must end; or -1. The checker closes `client`.
int token_checker_start(const struct state *state, const struct peer *peer, int client);

struct token_verdict token_check(int checker, const uint8_t secret[SECRET_BYTES]);

// From now on it watches the token. At the end, it tells those who come to the join socket why.
bool token_checker_watch(int checker, int join_socket);
