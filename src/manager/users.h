// The processes that may still connect to a private server: the program that it was started for,
// and after that any process that inherited the server's address.
#pragma once
#include <sys/types.h>

#include "manager/watch.h"

void users_open(pid_t program, const char *socket_path);

void users_watch(struct watch *watch);
void users_serve(const struct watch *watch);

bool users_remain(void);
