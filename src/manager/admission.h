// Decides whether a client gets a worker, and which.
#pragma once
#include "access/handover.h"

// Answers or hands over the socket, which the caller closes.
void admit(int socket, const struct hello *hello, const struct origin *origin);
