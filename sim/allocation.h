// All the memory that the simulated devices can reach, by address.
#pragma once
#include "base/numbers.h"
#include "call.h"
#include "object.h"

enum memory_kind {
    MEMORY_DEVICE,
    MEMORY_POOLED,
    MEMORY_VARIABLE,
    MEMORY_IMPORTED,
    MEMORY_MAPPED, // with cuMemMap
    MEMORY_MANAGED,
    MEMORY_PINNED,
    MEMORY_REGISTERED
};

struct allocation {
    struct object object;
    struct span span;
    enum memory_kind kind;
    CUcontext context;
    unsigned flags;
    bool sync_memops;
    uint64_t arena_offset; // in the exporter's arena, if imported
    int exporter;          // a process id
    unsigned opens;
    CUmemoryPool pool;
    struct physical_memory *mapped;
    unsigned accessors; // a bit for each device that may use mapped memory
};

extern struct object_kind allocation_kind;

// Maps new memory of any kind but the imported, mapped and registered ones.
CUresult allocation_create(struct allocation **created, enum memory_kind kind, size_t size,
                           CUcontext context, void *owner);

// Lists memory that is mapped already. NULL if it overlaps other memory.
struct allocation *allocation_list(enum memory_kind kind, struct span span, CUcontext context,
                                   void *owner);

struct allocation *allocation_at(uint64_t address);

// The lowest one that overlaps the span.
struct allocation *allocation_first(struct span span);

// NULL unless one allocation, or a run of accessible mappings, holds the whole range.
struct allocation *allocation_holding(uint64_t address, uint64_t size);

// Drops an allocation once its context's queued work is done, as the real driver does.
CUresult allocation_free(struct allocation *allocation);

// Under CULVERT_SIM_EXCLUSIVE_FREES, waits as if a free held the driver's lock while it waits.
void allocation_await_frees(void);

bool allocation_is_on_host(const struct allocation *allocation);

// Whether a kernel in this context can use the range without a fault.
bool kernel_can_reach(CUcontext context, uint64_t address, uint64_t size);

// The arena is a sparse file behind all the memory that this process allocates. NULL on failure.
void *arena_map(void *hint, size_t size, uint64_t *offset);
int arena_file(void);
