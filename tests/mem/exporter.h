// Another process that allocates device memory on request, and exports it.
#pragma once
#include "culvert/mem.h"

// Call it before any use of CUDA: it forks. The child ends with its parent.
void exporter_start(void);

// The handle names the middle of a new allocation, each of whose words holds `fill`.
struct culvert_mem_ipc_handle exporter_allocate(size_t size, uint32_t fill);

void exporter_free(const struct culvert_mem_ipc_handle *handle);
