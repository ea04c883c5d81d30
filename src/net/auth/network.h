// The sockets behind an address, and the peers at their other end.
#pragma once
#include <sys/socket.h>
#include <sys/types.h>

#include "base/log.h"
#include "protocol/address.h"

#define ENDPOINT_LIMIT 256
#define PEER_TEXT_BYTES 64
#define UNKNOWN_USER ((uid_t)-1)

struct endpoint {
    struct sockaddr_storage name;
    socklen_t size;
};

// Returns how many there are, the best first; 0 on failure. A name may take seconds to look up.
size_t endpoints_find(const struct address *address, struct endpoint endpoints[ENDPOINT_LIMIT],
                      struct problem *problem);

// Whether they may be different machines. One address of each IP version is taken for one machine.
bool endpoints_are_several(const struct endpoint *endpoints, size_t count);

// The address that names just this endpoint of `whole`.
struct address endpoint_address(const struct endpoint *endpoint, const struct address *whole);

// Whether it is an IP address that no other machine can reach.
bool endpoint_is_loopback(const struct endpoint *endpoint);

// The port of an IP or vsock socket's own end.
uint32_t socket_port(int socket);

// Makes it non-blocking, and has it send small messages at once.
void socket_make_prompt(int socket);

struct peer {
    char text[PEER_TEXT_BYTES];
    uint64_t source;    // the same for all connections of one host, IPv6 network, VM or local user
    uint64_t container; // of a local peer, as from process_container; only the manager looks
    uid_t user;         // known only on a Unix socket
};

struct peer peer_of(int socket);

// What to do if the error means that a sandbox forbids vsock; else null.
const char *vsock_remedy(const struct endpoint *endpoint, int error);
