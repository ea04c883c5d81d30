// Pinned and managed memory: shared files, mapped at one address on both sides and registered by
// the worker, so the GPU reaches the program's own pages.
#pragma once
#include "client/state/allocations.h"

CUresult pinned_allocate(void **start, size_t size, enum memory_kind kind, unsigned flags);
CUresult pinned_allocate_internal(void **start, size_t size); // of more than 256 KiB

struct file_part {
    int file;
    uint64_t offset;
    bool holds_data; // or has its pages already
};

// It belongs to no context. The current one pins it, or else the next that starts. If it is wanted
// at an address, this process holds that for the worker.
CUresult pinned_allocate_from_file(void **start, struct allocation wanted, struct file_part part);

// Makes any usable context current, or none, unless this one is. Returns the one to put back.
struct context *borrow_context_for_pinning(void);

// Whether no context pins it now, and so the driver does not know it. Needs the state lock.
bool pinned_is_orphan(const struct allocation *allocation);

// Its record has been taken, and no work uses it.
void pinned_free(const struct allocation *allocation);

// After the context has ended, which unpinned its memory.
void pinned_release_all(struct context *context);

// Has any usable context pin the files' memory that an ended one had. None may be freed meanwhile.
void pinned_adopt_orphans(void);
