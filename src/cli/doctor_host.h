#pragma once

// Reports on what this process's limits and kernel allow: shared memory, addresses, pinned memory
// and cores.
void check_host(void);
