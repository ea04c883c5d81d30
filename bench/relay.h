// A TCP relay that stands in for a network: it delays, limits, cuts and silences connections.
#pragma once
#include <netinet/in.h>
#include <stdbool.h>

#include "base/numbers.h"

// For each direction of each connection. Past it, the sender waits as for a full window.
#define IN_FLIGHT_LIMIT (256 * MIB)
#define CONNECTION_LIMIT 256

struct endpoint {
    struct sockaddr_storage address;
    socklen_t size;
};

// Set before the first connection.
struct network {
    struct endpoint upstream;
    int64_t round_trip_ns;
    double bytes_per_second; // each way, shared by all connections; 0 for no cap
    uint64_t seed;
};

extern struct network network;

// Connects to the upstream address, and forwards both ways on threads of its own.
void relay_take(int socket);

// Each cut is counted and printed. With no connection open, there is none.
void relay_cut(bool all);

// From now on, cuts after a random number of bytes with this mean. Zero stops that.
void relay_cut_every(uint64_t bytes);

// Holds back everything, the ends of connections too, for this long from now.
void relay_silence(int64_t duration_ns);

// Prints `metric` lines for the relay as `network` sets it up, and for plain loopback.
void relay_measure(unsigned streams, double seconds);

__attribute__((format(printf, 1, 2))) _Noreturn void fail(const char *format, ...);

// Reads HOST:PORT, with an IPv6 host in brackets.
struct endpoint endpoint_parse(const char *text);

// Both fill in a port of 0. A bound socket keeps its port for a listener that comes and goes.
int endpoint_bind(struct endpoint *endpoint);
int endpoint_listen(struct endpoint *endpoint);

// -1 on failure.
int endpoint_connect(const struct endpoint *endpoint);

void send_at_once(int socket);
