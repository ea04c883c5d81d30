// Answers inquiries: `culvert ps`, `kill` and the like. Nothing here waits for an inquirer.
#pragma once
#include "server/state/tenants.h"

// For a hello with SERVICE_CONTROL. The caller closes the socket.
void commands_admit(int socket, const struct hello *hello, const struct origin *origin,
                    const struct tenant *tenant);
void commands_close(void);
void commands_step(void);
