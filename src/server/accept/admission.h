// Decides whether a client gets a worker, and which.
#pragma once
#include "net/auth/handover.h"

// Answers or hands over the socket, which the caller closes.
void admit(int socket, struct hello *hello, struct origin *origin);
