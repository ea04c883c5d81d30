// How a worker that opens an IPC handle reaches the one that made it, to get descriptors for the
// memory. Each listens on an abstract socket. A confined worker may not connect, so it has its
// manager connect to both and pass it the connection.
#pragma once
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>

#define IPC_SECRET_WORDS 2

struct account_introduction {
    _Atomic uint64_t exporter, importer;      // their sockets
    _Atomic uint64_t proof[IPC_SECRET_WORDS]; // comes back with the connection
    _Atomic uint32_t is_wanted;
};

static inline struct sockaddr_un ipc_socket_place(uint64_t name)
{
    struct sockaddr_un place = {.sun_family = AF_UNIX};
    snprintf(place.sun_path + 1, sizeof place.sun_path - 1, "culvert-ipc-%016" PRIx64, name);
    return place;
}
