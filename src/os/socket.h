// Unix stream sockets that carry fixed-size records and file descriptors.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <sys/un.h>

// Returns a socket that is closed on exec, or -1 with errno set. Gives up within a second.
int socket_connect(const struct sockaddr_un *place);

// Sends all the bytes, and the descriptor unless it is -1. Never raises SIGPIPE.
bool socket_send(int socket, const void *bytes, size_t size, int descriptor);

// Receives exactly `size` bytes. A descriptor that came with them is stored, else -1; with a null
// `descriptor` it is closed. At the end of the stream, errno is ECONNRESET.
bool socket_receive(int socket, void *bytes, size_t size, int *descriptor);

bool socket_peer_is_gone(int socket);
