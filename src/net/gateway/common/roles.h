// What this program can be. Each role returns an exit status.
#pragma once
#include "net/link/link.h"
#include "protocol/greeting.h"

// Stands in for a worker, on the client's machine. Detached, it was started by the client itself.
int run_client_side(const char *servers, bool detached);

// Stands in for a client, on the server's machine.
int run_server_side(void);

// The next two carry one client's channels, files and host memory over a link, so that the client
// and its worker each see a local peer. They run until the session ends; the caller closes the
// link.

// Answers `hello` on the client's socket. `server` is the address, for messages.
int relay_client_side(struct link *link, int client, const struct hello *hello, const char *server);

struct server_side_options {
    // Passes a valid hello to the manager. Returns the socket on which the welcome will come, and
    // which then leads to the worker; or -1.
    int (*ask_for_worker)(const struct hello *hello);
    const char *cache_folder; // this tenant's module images; it exists. NULL to keep none
};

int relay_server_side(struct link *link, const struct server_side_options *options);
