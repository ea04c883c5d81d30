// How each connection between two gateways starts. The client sends a preface in clear, by which
// the manager routes it. Then, under TLS if the preface says so, it sends a proof and gets a
// verdict, after which the connection is the link's. A refusal may also come at once, in clear.
#pragma once
#include "base/clock.h"
#include "net/auth/token.h"
#include "protocol/greeting.h"

#define STREAM_MAGIC 0x73766c63U
#define STREAM_VERSION 2U
#define STREAM_PREAMBLE ((struct preamble){STREAM_MAGIC, STREAM_VERSION})

#define SESSION_ID_BYTES 16
#define DEFAULT_GRACE_NS (60 * NS_PER_S)
#define LONGEST_GRACE_NS (86400 * NS_PER_S)

enum preface_flags {
    PREFACE_TLS = 1,
    PREFACE_JOINS = 2, // an existing session; else it asks for a new one, as subflow 0
    PREFACE_ASKS = 4   // no session: a question follows the proof, and the verdict answers it
};

struct preface {
    struct preamble preamble;
    uint32_t flags;
    uint32_t subflow;
    uint8_t session[SESSION_ID_BYTES];
};

struct proof {
    uint8_t secret[SECRET_BYTES]; // the session's when joining, else the token's or zeros
    uint32_t subflow;             // again, since the preface could have been altered
    // For a new session: the program, as its own machine knows it. These are only claims.
    uint32_t pid;
    uint32_t uid;
    uint32_t unused;
    uint64_t machine; // the same for programs that see each other's ids
};

struct question {
    uint32_t verb; // one for placement
    uint32_t unused;
    uint64_t job;
    uint64_t memory;
};

struct introduction {
    struct proof proof;
    struct question question; // sent only after PREFACE_ASKS
};

static inline size_t introduction_size(const struct preface *preface)
{
    return preface->flags & PREFACE_ASKS ? sizeof(struct introduction) : sizeof(struct proof);
}

enum outcome {
    OUTCOME_TRY_AGAIN,
    OUTCOME_FINAL,
    OUTCOME_ADMITTED
};

// It has the size of a welcome, and the preamble and `refusal` keep their places in every version.
struct verdict {
    struct preamble preamble;
    union {
        char refusal[444];
        uint8_t session_key[DIGEST_BYTES]; // for a new session under TLS: its fingerprint
    };
    uint32_t outcome;
    union {
        struct { // for a new session
            int64_t grace_ns;
            uint8_t session[SESSION_ID_BYTES];
            uint8_t secret[SECRET_BYTES];
        };
        struct offer offer; // for a question; `refusal` then holds what the server lacks
    };
};

_Static_assert(sizeof(struct verdict) == sizeof(struct welcome), "either may answer a preface");

struct verdict verdict_refusing(enum outcome outcome, const char *refusal);

// Sends a refusal in clear, without waiting. The caller closes the socket.
__attribute__((format(printf, 3, 4))) void stream_refuse(int socket, enum outcome outcome,
                                                         const char *format, ...);

// A session's gateway takes further connections at a Unix socket in the abstract namespace, named
// by a hash of the session's id. So any later manager finds it, and it leaves nothing behind. Both
// ends accept only the server's user. Each returns a non-blocking socket, or -1.
int join_socket_open(const uint8_t session[SESSION_ID_BYTES]);
int join_socket_accept(int join_socket);

// Passes the preface and the connection to the session. Returns an errno, which is ECONNREFUSED
// if there is no such session.
int join_socket_pass(const struct preface *preface, int connection);
