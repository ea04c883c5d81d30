// The processes that may still connect to a private server: the program that it was started for,
// and after that any process that inherited the server's address.
#pragma once
#include <sys/types.h>

#include "server/state/loop.h"

void private_users_open(pid_t program, const char *socket_path);
void private_users_step(void);

bool private_users_remain(void);
