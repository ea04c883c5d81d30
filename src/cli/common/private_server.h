// A server for this process and its descendants alone.
#pragma once
#include <sys/un.h>

#include "server/state/workers.h"

// Clients can connect as soon as this returns. The server is no child of this process and outside
// its session, and removes itself when its last user has ended. Logs any failure.
bool private_server_start(const struct backend *backend, struct sockaddr_un *place);
