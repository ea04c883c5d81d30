// The server's gateway's thread that lets further connections join its session.
#pragma once
#include "net/auth/stream.h"
#include "net/link/link.h"

struct join_options {
    int join_socket;
    struct link *link;
    uint8_t secret[SECRET_BYTES];
    bool uses_tls;
    int token_checker; // the gateway ends when this is readable; -1 without a token
};

bool joins_start(const struct join_options *orders);

// After this it no longer touches the link.
void joins_stop(void);

// Takes the preface and the connection that a manager left at the socket. Returns the socket, or
// -1.
int join_socket_take(int join_socket, struct preface *preface);
