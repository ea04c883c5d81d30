// A listening socket and its file.
#pragma once
#include <stdbool.h>
#include <sys/types.h>
#include <sys/un.h>

struct listener {
    int socket;
    struct sockaddr_un place;
    ino_t inode; // of the file, so that a successor's is not removed
};

// Only the owner may connect. Replaces the file that a dead server left. Logs any failure.
bool listener_open(struct listener *listener, const struct sockaddr_un *place);

void listener_close(struct listener *listener);
