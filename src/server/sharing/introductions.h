// Connects a confined worker to the one whose IPC handle it opens. See protocol/ipc_sockets.h.
#pragma once

void introductions_step(void);
