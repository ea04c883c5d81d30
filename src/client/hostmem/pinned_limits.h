// The real limits on pinned memory. Each refusal logs the limit, its value and how to raise it.
#pragma once
#include <stdbool.h>

#include "base/numbers.h"

// Shared memory past a limit is not refused by the kernel: it kills a process. So this looks first.
bool pinned_memory_has_room(size_t size);

// Explains the errno of a failure to make or map a shared file.
void explain_shared_memory_failure(size_t size);

void explain_pinning_failure(size_t size);

// How much memory the program's own pages would take if they were all touched, roughly.
size_t bytes_not_resident(struct span pages);
