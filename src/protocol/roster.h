// Which client each worker serves. The manager keeps this in a file, and NVML workers read it to
// show a client's process where the driver names its worker.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#include "os/process.h"

#define WORKER_ROSTER_FD 4 // where an NVML worker finds the file

// Ids are those of the manager's pid namespace; a client outside it has 0. But a remote client has
// the id that it sees itself, which means something only to clients of the same realm.
struct roster_entry {
    pid_t worker; // 0 in an empty slot
    pid_t client;
    uint64_t realm;  // stands for a tenant and a pid namespace elsewhere; 0 for a local client
    uint64_t tenant; // a hash of its name, and of the container if the name came from a user's id
    uint64_t token;  // a hash of its id
    bool is_operator;
    struct pid_depth place; // of a local client, which a confined worker cannot look up
};

// Returns -1 with errno set on failure.
int roster_create(void);

// Fills in the place.
void roster_write(int roster, size_t slot, struct roster_entry entry);

// For a worker that is about to be confined: the descriptor, and any reopened one, cannot write.
void roster_make_read_only(int roster);

// False if the process is not a worker with a client.
bool roster_find(int roster, pid_t worker, struct roster_entry *entry);

// The process that connected, or 0 if it is outside this pid namespace.
pid_t peer_process(int socket);
