// Pinned and managed memory: shared files, mapped at one address on both sides and registered by
// the worker, so the GPU reaches the program's own pages.
#pragma once
#include "client/state/allocations.h"

CUresult pinned_allocate(void **start, size_t size, enum memory_kind kind, unsigned flags);
CUresult pinned_allocate_internal(void **start, size_t size); // of more than 256 KiB

// Its record has been taken, and no work uses it.
void pinned_free(const struct allocation *allocation);

// After the context has ended, which unpinned its memory.
void pinned_release_all(struct context *context);
