// Holds up the program's writes to some pages while they are replaced. One at a time.
#pragma once
#include <stdbool.h>

#include "base/numbers.h"

// The pages must be present, and the caller must not write to them, nor take a signal.
bool write_barrier_raise(struct span pages);

// The caller has set their protection again.
void write_barrier_lower(struct span pages);
