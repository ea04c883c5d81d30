// Pinned and managed memory: shared files, mapped at one address on both sides and registered by
// the worker, so the GPU reaches the program's own pages.
#pragma once
#include "client/state/allocations.h"

CUresult pinned_allocate(void **start, size_t size, enum memory_kind kind, unsigned flags);
CUresult pinned_allocate_internal(void **start, size_t size); // of more than 256 KiB

struct file_part {
    int file;
    uint64_t offset;
    bool holds_data; // of another process
};

// It belongs to no context. The current one pins it, or else the next that starts.
CUresult pinned_allocate_for_pool(void **start, size_t size, CUmemoryPool pool,
                                  struct file_part part);

// Its record has been taken, and no work uses it.
void pinned_free(const struct allocation *allocation);

// After the context has ended, which unpinned its memory.
void pinned_release_all(struct context *context);

// Has any usable context pin the pools' memory that an ended one had. None may be freed meanwhile.
void pinned_adopt_orphans(void);
