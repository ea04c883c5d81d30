// Carries one client's channels, files and host memory over a link, so that the client and its
// worker each see a local peer. Each of these runs on the main thread until its session ends, and
// returns an exit status. The caller then closes the link.
#pragma once
#include "link/link.h"
#include "wire/greeting.h"

// Answers `hello` on the client's socket. `server` is the address, for messages.
int bridge_near(struct link *link, int client, const struct hello *hello, const char *server);

struct far_options {
    // Passes a valid hello to the manager. Returns the socket on which the welcome will come, and
    // which then leads to the worker; or -1.
    int (*ask_for_worker)(const struct hello *hello);
    const char *cache_folder; // this tenant's module images; it exists. NULL to keep none
    uint64_t cache_bytes;
};

int bridge_far(struct link *link, const struct far_options *options);
