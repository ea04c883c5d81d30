#pragma once
#include "client/state/allocations.h"

// Frees or unregisters memory of that kind, once no work can use it.
CUresult host_memory_free(uint64_t start, enum memory_kind kind);
