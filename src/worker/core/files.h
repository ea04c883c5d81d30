// File descriptors that cross the socket beside the calls that use them.
#pragma once
#include <stdbool.h>

#include "protocol/private_calls.h"

void files_start(int client_socket);

// From now on a call waits for its file however long that takes.
void files_expect_delays(void);

// Keeps a descriptor for the call that will name its id. -1 stands for one that was lost.
void file_arrived(file_id id, int descriptor);

// The caller closes the result. -1 if it does not come.
int file_take(file_id id);

// Sends the descriptor to the client, and closes it.
CUresult file_give(int descriptor);
