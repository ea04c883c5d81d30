// The handles that the driver has given out and not yet taken back. Any thread may call these.
#pragma once
#include <stdatomic.h>

#include "guard_calls.h"

struct handle {
    enum handle_kind kind;
    uint64_t value;
};

#define HANDLE(kind, value) ((struct handle){kind, (uint64_t)(value)})
#define NO_HANDLE ((struct handle){0})

// How a handle came out of the driver.
enum route {
    ROUTE_OWNED,   // it ends with this owner, if there is one, whatever was known before
    ROUTE_FOUND,   // by a query that says nothing of its owner
    ROUTE_COUNTED, // with one more reference
    ROUTE_LASTING, // it never ends
};

#define RECENT_HANDLES 4096

// Known handles by their hash, so that a launch takes no lock. Written under the registry's lock.
extern _Atomic uint64_t recent_handles[HANDLE_KINDS][RECENT_HANDLES];

static inline _Atomic uint64_t *recent_place(struct handle handle)
{
    return &recent_handles[handle.kind][hash_word(0, handle.value) % RECENT_HANDLES];
}

bool handle_look_up(struct handle handle);

static inline bool handle_is_recent(struct handle handle)
{
    return atomic_load_explicit(recent_place(handle), memory_order_relaxed) == handle.value;
}

static inline bool handle_is_known(struct handle handle)
{
    return handle_is_recent(handle) || handle_look_up(handle);
}

// Programs cast these to each other, and the driver tells them apart.
static inline enum handle_kind stand_in_for(enum handle_kind kind)
{
    return kind == HANDLE_CUfunction  ? HANDLE_CUkernel
           : kind == HANDLE_CUkernel  ? HANDLE_CUfunction
           : kind == HANDLE_CUcontext ? HANDLE_CUgreenCtx
                                      : kind;
}

// Null and the built-in streams are for the driver to judge.
static inline CUresult handle_admit(struct handle handle)
{
    struct handle cast = {stand_in_for(handle.kind), handle.value};
    uint64_t highest_special = handle.kind == HANDLE_CUstream ? (uint64_t)CU_STREAM_PER_THREAD : 0;
    bool known = handle.value <= highest_special || handle_is_recent(handle) ||
                 handle_is_recent(cast) || handle_look_up(handle) || handle_look_up(cast);
    return known ? CUDA_SUCCESS : handle_errors[handle.kind];
}

// `values` is null, or an array of handles.
CUresult handles_admit(enum handle_kind kind, const void *values, size_t count);
void handles_record(enum handle_kind kind, const void *values, size_t count, enum route route,
                    struct handle owner);

void handle_record(struct handle handle, enum route route, struct handle owner);
struct handle handle_owner(struct handle handle);

// The driver may give a destroyed handle's value to another thread at once. So take the moment
// before the call; whatever is recorded after it stays.
uint64_t handles_moment(void);
void handle_retire(struct handle handle, uint64_t moment);
void handle_retire_belongings(struct handle owner, uint64_t moment);

// Retires it with its last reference.
void handle_release(struct handle handle);
