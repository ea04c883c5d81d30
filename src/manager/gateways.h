// Far gateways, from their connection's preface until they have asked for a worker. From then on
// they need no manager.
#pragma once
#include "access/handover.h"
#include "manager/watch.h"

#define STRANGER_LIMIT 128 // gateways whose client has not proved itself
#define ARRIVAL_LIMIT 256  // those, and the ones that have yet to pass on a hello

// `admit` gets each valid hello, with the socket for its worker, which is closed afterwards.
void gateways_open(const struct session_terms *terms,
                   void (*admit)(int socket, const struct hello *hello,
                                 const struct origin *origin));
void gateways_close(void);

// Hands the connection to its session's gateway or to a new one, or refuses it. The caller closes
// the socket.
void gateways_route(int socket, const struct preface *preface, const struct peer *peer,
                    const char *entrance);

void gateways_watch(struct watch *watch);
void gateways_serve(const struct watch *watch);
