// Serves workers' requests for room on a GPU: one at a time for each GPU, in the order in which
// they came, by ordering others to swap out. Nothing here blocks.
#pragma once
#include "server/state/clients.h"

// `address` is the server's, which its successor has too.
void swap_open(const char *address);
void swap_step(void);
