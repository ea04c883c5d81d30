// A connection to a far gateway, from its preface to its verdict. Nothing here waits.
#pragma once
#include "access/network.h"
#include "access/stream.h"
#include "link/conduit.h"

#define REVOKED_REFUSAL "the token was revoked; ask for a new one"
#define EXPIRED_REFUSAL "the token has expired; ask for a new one"

struct visitor {
    struct conduit *conduit;
    struct preface preface;
    struct peer peer;
    int64_t deadline;
    bool is_shaking_hands;
    size_t heard;
    struct introduction said;
};

// Takes the socket over, even on failure.
bool visitor_open(struct visitor *visitor, int socket, const struct preface *preface);

enum hearing {
    HEARING_WAITS, // for the socket to be readable, or for the deadline
    HEARING_DONE,  // the introduction is whole
    HEARING_ENDED  // the cause was logged, and the connection closed
};

enum hearing visitor_hear(struct visitor *visitor);

// Logs the cause, sends the refusal and closes the connection.
void visitor_refuse(struct visitor *visitor, enum outcome outcome, const char *cause,
                    const char *refusal);

// Completes and sends the verdict. Returns the connection, or NULL if it has ended.
struct conduit *visitor_admit(struct visitor *visitor, struct verdict verdict);
