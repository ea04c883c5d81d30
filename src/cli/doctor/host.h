#pragma once
#include <stdbool.h>

// Reports on what this process's limits and kernel allow: shared memory, addresses, pinned memory
// and cores. With a `remote` server, it leaves out what binds only a driver on this machine.
void check_host(bool remote);
