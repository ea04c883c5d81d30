// One index of the memory that the GPU can reach. Host memory is always in it. For device memory it
// is only a cache: an address of the worker's that is missing here is left to the driver.
#pragma once
#include "base/spans.h"
#include "client/state/contexts.h"
#include "protocol/private_calls.h"

// Up to here pageable bytes ride in the message, and the driver takes an upload without waiting.
#define SMALL_COPY_BYTES (64 * KIB)

enum memory_kind {
    KIND_NONE,
    KIND_DEVICE, // plain, pitched or opened by IPC
    KIND_POOL,
    KIND_MAPPED, // by cuMemMap
    KIND_PINNED,
    KIND_MANAGED,
    KIND_REGISTERED,
};

struct allocation {
    struct span span;
    enum memory_kind kind;
    unsigned flags; // as given for host memory
    // Its owner; for pool and mapped memory, one context known to have full access, or null.
    struct context *context;
    uint64_t serial;       // never reused
    uint64_t reservation;  // of mapped memory: a copy may run on through its neighbours
    uint64_t device_start; // of host memory: its address for kernels
    uint64_t copy_start;   // and for copies, where it is registered from the start
    bool synchronous;      // CU_POINTER_ATTRIBUTE_SYNC_MEMOPS is set
    bool imported;         // by IPC
    bool internal;         // pinned for culvert's own use
    bool copy_only;        // as far as the client knows, no remote kernel can reach it yet
    uint64_t spare_key;    // equal for device allocations that can stand in for each other, or zero
    bool recurs;           // one with that key had just been freed
    bool was_spare;        // so the driver's id for it is an earlier allocation's
    CUmemoryPool host_pool; // that it came from
    struct chunk *chunk;    // of pinned and managed memory
    struct page_advice *advice;
    struct pointer_answers *answers;
};

static inline bool kind_is_host(enum memory_kind kind)
{
    return kind >= KIND_PINNED;
}

// Set once another process may see this one's device memory or events through an IPC handle.
extern atomic_bool shares_with_other_processes;

// Set once any graph may allocate memory. The driver refuses to launch one whose memory is live.
extern atomic_bool graphs_allocate;

// These need the state lock.
extern struct span host_allocations_hull; // covers all that there have been
struct allocation *allocation_find(uint64_t address);
struct allocation *allocation_first(uint64_t start, uint64_t end);
void allocation_drop(struct allocation *allocation);
void device_allocations_drop_all(const struct context *context);
void allocation_set_synchronous(struct allocation *allocation, bool synchronous);

// Whether the range lies in one ordinary allocation of the current context. It may say no wrongly,
// but it reads no record. Needs the state lock.
bool is_plain_memory(uint64_t start, uint64_t size);

// The kind of memory, if all of the range is there for the current context to read and write
// asynchronously; else KIND_NONE. Needs the state lock.
enum memory_kind usable_kind(uint64_t start, uint64_t size);

// The rest take the state lock. Stale device records in the way of a new one are dropped.
bool allocation_add(struct allocation allocation);

// Copies the record that holds the address; false if there is none.
bool allocation_describe(uint64_t address, struct allocation *copy);

// Drops the record of device memory that starts there, and returns its kind.
enum memory_kind drop_allocation_at(uint64_t start);

// Removes the record of which this is a copy; false if another thread already has.
bool allocation_take(const struct allocation *copy);

// Removes and copies the next record after `taken` of a context's registered, or other, host
// memory.
bool allocation_take_next(const struct context *context, bool registered, struct allocation *taken);

// Whether the driver would accept such a memset.
bool can_fill(uint64_t start, size_t element_size, size_t count);
bool can_fill_rows(uint64_t start, size_t element_size, size_t width, size_t height, size_t pitch);

// Whether the driver would accept the copy and return at once.
bool can_defer_copy(const struct linear_copy *copy, const void *upload, const void *download);
