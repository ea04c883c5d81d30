// The workers and gateways that are alive, and the client that each serves.
#pragma once
#include <limits.h>
#include <sys/types.h>

#include "base/config.h"
#include "server/state/clients.h"
#include "server/state/loop.h"

// What the workers load in place of culvert's libraries: paths or sonames.
struct backend {
    char driver[PATH_MAX];
    char nvml[PATH_MAX];
    char upstream[SERVER_LIST_BYTES]; // unless it is empty, client's gateways take the workers'
                                      // place
};

// A worker that has no client yet.
struct idle_worker {
    pid_t pid;
    int channel;
    struct tenant *tenant; // the only one that it may serve
    uint64_t devices_hash;
    struct event *event; // that watches the channel of a warm one
};

// Logs any failure.
bool workers_open(const struct backend *backend);

// Ends them all, by force if they take too long. SIGCHLD must be blocked.
void workers_close(void);

// On failure, `problem` gets the cause and the remedy.
bool worker_start(enum service service, bool warm, struct tenant *tenant, const char *devices,
                  struct idle_worker *worker, char *problem, size_t capacity);

bool gateway_start(struct idle_worker *gateway, char *problem,
                   size_t capacity); // a server-side one

// For a server-side gateway: records its client.
void gateway_note_origin(pid_t pid, struct tenant *tenant, const struct origin *origin);

// Those of the tenant that are starting or ending, or that carry a command.
size_t gateways_without_worker(const struct tenant *tenant);

// The caller logs why. False if it was killed before, or has ended.
bool worker_kill(pid_t pid);

// For a worker that the last manager started. No signal tells of its end, so it is looked for.
void worker_adopt(struct client *client);
void workers_step(void);

// Kills the worker, and logs the reason with the client's name.
__attribute__((format(printf, 2, 3))) void client_end(struct client *client, const char *format,
                                                      ...);

// Passes the client on. False if the worker has died. The caller closes both sockets.
bool worker_assign(struct idle_worker worker, int socket, const struct hello *hello,
                   const struct origin *origin);

// Collects those that have ended, and logs an end that was not normal.
void workers_reap(void);

size_t workers_alive(void);

// Whether gateways to an upstream server take their place.
bool workers_are_upstream(void);
