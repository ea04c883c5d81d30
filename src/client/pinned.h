// Pinned and managed memory: shared files, mapped at one address on both sides and registered by
// the worker, so the GPU reaches the program's own pages.
#pragma once
#include "client/allocations.h"

CUresult pinned_allocate(void **start, size_t size, enum memory_kind kind, unsigned flags);
CUresult pinned_allocate_internal(void **start, size_t size); // of more than 256 KiB
CUresult pinned_free(uint64_t start, enum memory_kind kind);

// After the context has ended, which unpinned its memory.
void pinned_release_all(struct context *context);
