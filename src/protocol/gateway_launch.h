// Starting the client's gateway from inside a client's program, which must not notice it.
#pragma once
#include "base/log.h"
#include "protocol/greeting.h"

#define GATEWAY_PROGRAM "libexec/culvert/culvert-gateway"

// Returns the socket on which the gateway will answer the hello, or -1.
int launch_gateway(const char *address, const struct hello *hello, struct problem *problem);
