// The workers and gateways that are alive, and the client that each serves.
#pragma once
#include <limits.h>
#include <sys/types.h>

#include "access/handover.h"

// What the workers load in place of culvert's libraries: paths or sonames.
struct backend {
    char driver[PATH_MAX];
    char nvml[PATH_MAX];
    struct address upstream; // if it has a text, near gateways to it take the workers' place
};

// A worker that has no client yet.
struct idle_worker {
    pid_t pid;
    int channel;
};

// Logs any failure.
bool workers_open(const struct backend *backend);

// Ends them all, by force if they take too long. SIGCHLD must be blocked.
void workers_close(void);

// On failure, `problem` gets the cause and the remedy.
bool worker_start(enum service service, bool warm, struct idle_worker *worker, char *problem,
                  size_t capacity);

bool gateway_start(struct idle_worker *gateway, char *problem, size_t capacity); // a far one

// For a far gateway: records its client.
void worker_note_origin(pid_t pid, const struct origin *origin);

// The caller has logged why.
void worker_kill(pid_t pid);

// Passes the client on. False if the worker has died. The caller closes both sockets.
bool worker_assign(struct idle_worker worker, int socket, const struct hello *hello,
                   const struct origin *origin);

// Collects those that have ended, and logs an end that was not normal.
void workers_reap(void);

size_t workers_alive(void);
