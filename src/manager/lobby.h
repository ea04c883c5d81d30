// Connections whose hello has not all arrived. Nothing here waits for a client.
#pragma once
#include "manager/watch.h"
#include "wire/greeting.h"

#define LOBBY_SEATS 256

// `admit` gets each whole and valid hello. The lobby closes the socket afterwards.
void lobby_open(void (*admit)(int socket, const struct hello *hello));
void lobby_close(void);

void lobby_watch(struct watch *watch);
void lobby_serve(const struct watch *watch);

// False while the system has no room for another connection.
bool lobby_is_accepting(void);
void lobby_accept(int listening_socket);

bool lobby_is_empty(void);
