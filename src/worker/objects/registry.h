// The one record of each object that the driver has made for the client: who owns it, and so ends
// it, and what it costs. api/cuda/objects.rules says which calls make and end which. Policies
// subscribe to the ends. Any thread may call these.
#pragma once
#include "base/spans.h"
#include "handle_kinds.h"
#include "worker/core/driver.h"

struct handle {
    enum handle_kind kind;
    uint64_t value;
};

#define HANDLE(kind, value) ((struct handle){kind, (uint64_t)(value)})
#define NO_HANDLE ((struct handle){0})

// How a handle came out of the driver.
enum route {
    ROUTE_NEW,     // just made, so an object that had this value has ended
    ROUTE_OWNED,   // it ends with this owner, if there is one, whatever was known before
    ROUTE_FOUND,   // by a query that says nothing of its owner
    ROUTE_COUNTED, // with one more reference
    ROUTE_LASTING, // it never ends
};

struct object {
    struct span span; // of device memory, which the address index holds; else empty
    struct handle handle;
    uint64_t size;        // of host memory
    CUdevice device;      // of a context
    bool is_live_context; // a created one, or a primary one that is active; never a green one
    bool lasting;

    // Its cost, for the quota. Of a context's, a part could not be predicted, and a heap is
    // promised.
    uint64_t charge, unpredicted, promised;

    void *data; // what the driver may use for as long as the object lives
    void (*release_data)(void *data);

    // It ends when both counts are zero. Without references, its handle is no longer valid.
    uint64_t references;
    uint64_t holds;      // by objects that use it, as a mapping does its memory
    struct object *held; // by this one
    uint64_t moment;
    struct object *owner, *children;
    struct object *next, **link; // among its owner's children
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

// Records new device memory, in place of any that overlaps it.
void handle_record_memory(enum handle_kind kind, struct span span, struct handle owner);

// The driver may give a destroyed handle's value to another thread at once. So take the moment
// before the call; whatever is recorded after it stays.
uint64_t handles_moment(void);
void handle_retire(struct handle handle, uint64_t moment);
void handle_release(struct handle handle, uint64_t moment); // retires it with its last reference
void handles_retire_within(struct span span, uint64_t moment);

// Ends a lasting object and its children, but keeps its handle valid.
void handle_empty(struct handle handle, uint64_t moment);

// Takes the lock whether or not there is a record. Do not call the driver under it.
struct object *object_lock(struct handle handle);
void objects_unlock(void);

void object_hold(struct handle holder, struct handle held);
void object_attach(struct handle handle, void *data, void (*release_data)(void *data));

// The device memory that covers the bytes, or no handle.
struct handle object_at(struct span bytes);

extern _Atomic size_t object_counts[HANDLE_KINDS];

// The values of all valid handles of a kind, ending in zero, for free(). NULL without memory.
uint64_t *objects_list(enum handle_kind kind);

// Call it before any thread starts. `on_end` runs without the lock, on the thread whose call ended
// the object, and for children before their owner.
void objects_subscribe(void (*on_end)(const struct object *object));
