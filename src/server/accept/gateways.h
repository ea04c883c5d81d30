// Server-side gateways, from their connection's preface until they have asked for a worker. From
// then on they need no manager.
#pragma once
#include "net/auth/handover.h"

void gateways_open(const struct session_terms *terms);
void gateways_close(void);

// Hands the connection to its session's gateway or to a new one, or refuses it. The caller closes
// the socket.
void gateways_route(int socket, const struct preface *preface, const struct peer *peer,
                    const char *entrance);
