// Decides whether a client gets a worker, and which.
#pragma once
#include "server/state/tenants.h"

void admission_open(bool must_separate_tenants);

// The tenant that may be served, or null.
struct tenant *admission_tenant(struct origin *origin, struct problem *problem);

// Answers or hands over the socket, which the caller closes.
void admit(int socket, struct hello *hello, struct origin *origin);
