// Answers inquiries: `culvert ps`, `kill` and the like. Nothing here waits for an asker.
#pragma once
#include "manager/tenants.h"
#include "manager/watch.h"

#define CONTROL_SEATS 128 // askers whose answer is not ready, or not read

// For a hello with SERVICE_CONTROL. The caller closes the socket.
void control_admit(int socket, const struct hello *hello, const struct origin *origin,
                   const struct tenant *tenant, bool is_operator);
void control_close(void);

void control_watch(struct watch *watch);
void control_serve(const struct watch *watch);

// Call it for every hello: notes the client's command and party in `origin`.
void control_read_label(const struct hello *hello, struct origin *origin);

// For every hello that goes to an upstream server, to which all of this one's tenants are one:
// labels it with its tenant here, and narrows an inquiry to that tenant's clients.
void control_write_label(struct hello *hello, const struct tenant *tenant, bool is_operator);
