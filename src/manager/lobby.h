// Connections whose hello or preface has not all arrived. Nothing here waits for a client.
#pragma once
#include "access/handover.h"
#include "manager/listener.h"
#include "manager/watch.h"

#define LOBBY_SEATS 256

// `admit` gets each whole and valid hello, and the gateways get each preface. The lobby closes the
// socket afterwards.
void lobby_open(void (*admit)(int socket, const struct hello *hello, const struct origin *origin));
void lobby_close(void);

void lobby_watch(struct watch *watch);
void lobby_serve(const struct watch *watch);

// False while the system has no room for another connection.
bool lobby_is_accepting(void);
void lobby_accept(const struct listener *listener);

bool lobby_is_empty(void);
