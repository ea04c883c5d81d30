// A listening socket and any file that it has.
#pragma once
#include <stdbool.h>
#include <sys/types.h>

#include "protocol/address.h"

#define LISTENER_LIMIT 16

struct listener {
    int socket;
    struct address address; // with the port that it has
    bool takes_clear;       // connections without TLS
    ino_t inode;            // of the file, so that a successor's is not removed
};

// A Unix socket gets the permissions `mode`, and replaces the file that a dead server left.
// `insecure` allows clear connections from other machines and VMs. Logs any failure.
bool listener_open(struct listener *listener, const struct address *address, mode_t mode,
                   bool insecure);

void listener_close(struct listener *listener);
