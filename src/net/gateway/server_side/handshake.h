// A connection to a server-side gateway, from its preface to its verdict. Nothing here waits.
#pragma once
#include "net/auth/network.h"
#include "net/auth/stream.h"
#include "net/link/transport.h"

struct handshake {
    struct transport *transport;
    struct preface preface;
    struct peer peer;
    int64_t deadline;
    bool is_shaking_hands;
    size_t heard;
    struct introduction said;
};

// Takes the socket over, even on failure.
bool handshake_open(struct handshake *handshake, int socket, const struct preface *preface);

enum hearing {
    HEARING_WAITS, // for the socket to be readable, or for the deadline
    HEARING_DONE,  // the introduction is whole
    HEARING_ENDED  // the cause was logged, and the connection closed
};

enum hearing handshake_hear(struct handshake *handshake);

// Logs the cause, sends the refusal and closes the connection.
void handshake_refuse(struct handshake *handshake, enum outcome outcome, const char *cause,
                      const char *refusal);

// Completes and sends the verdict. Returns the connection, or NULL if it has ended.
struct transport *handshake_admit(struct handshake *handshake, struct verdict verdict);
