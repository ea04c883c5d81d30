// What passes between the manager and a server-side gateway, on WORKER_MANAGER_FD. The manager
// sends a handover with the connection attached. Once the client has proved itself the gateway
// sends its origin. It gets its terms with the tenant's ledger, and then one byte with the tenant's
// log. Later it sends its hello, with the socket for the worker attached.
#pragma once
#include "net/auth/network.h"
#include "net/auth/stream.h"
#include "net/auth/token_store.h"
#include "os/process.h"

#define DEFAULT_CACHE_BYTES (4 * GIB)

struct session_terms {
    struct state state; // with an empty folder if the server has none
    int64_t grace_ns;
};

struct handover {
    struct preface preface;
    struct peer peer;
    struct session_terms terms;
};

// Who a worker serves.
struct origin {
    char tenant[TENANT_BYTES];     // the token's, or "uid:N" for a user of a Unix socket
    char token_id[TOKEN_ID_BYTES]; // empty without a token
    uint64_t token_memory;         // its token's limit on GPU memory; zero is none
    char address[PEER_TEXT_BYTES]; // empty if the client shares memory with its worker
    char entrance[sizeof((struct sockaddr_un *)0)->sun_path]; // the Unix socket it reached, if any
    // With an address, these are the client's own claims about its machine.
    pid_t pid;
    uid_t uid;
    uint64_t machine;
    char command[PROCESS_NAME_BYTES];
    uint64_t party; // as in struct hello

    // The manager finds these out.
    uint64_t container; // as in struct peer
    bool is_operator;
    pid_t gateway; // zero without one
};

struct gateway_terms {
    struct account_terms account;
    struct problem refusal; // empty if it may go on
    uint32_t outcome;       // of a refusal
};

#define LOCAL_TENANT_PREFIX "uid:"
#define LOCAL_TENANT_FORMAT LOCAL_TENANT_PREFIX "%u"
