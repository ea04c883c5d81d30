// What this program can be. Each role returns an exit status.
#pragma once
#include <stdbool.h>

// Stands in for a worker, on the client's machine. Detached, it was started by the client itself.
int be_near(const char *servers, bool detached);

// Stands in for a client, on the server's machine.
int be_far(void);

// What a far gateway becomes when its token is revoked or expires: it only tells the client so.
#define REVOKED_ROLE "revoked"
#define EXPIRED_ROLE "expired"
int be_ended(bool has_expired);

unsigned bulk_strands(void);
