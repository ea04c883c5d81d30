#include "worker/guard_handles.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/handle_map.h"
#include "base/log.h"

struct record {
    struct handle handle;
    uint64_t moment;
    uint64_t references;
    bool lasting;
    struct record *owner;
    struct record *belongings;
    struct record *next; // of the same owner
    struct record **link;
};

_Atomic uint64_t recent_handles[HANDLE_KINDS][RECENT_HANDLES];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // never held over a call to the driver
static struct handle_map records[HANDLE_KINDS];
static _Atomic uint64_t now;

static struct record *find(struct handle handle)
{
    return handle.value ? handle_map_get(&records[handle.kind], handle.value) : NULL;
}

bool handle_look_up(struct handle handle)
{
    pthread_mutex_lock(&lock);
    bool known = find(handle);
    if (known)
        atomic_store_explicit(recent_place(handle), handle.value, memory_order_relaxed);
    pthread_mutex_unlock(&lock);
    return known;
}

static struct handle element(enum handle_kind kind, const void *values, size_t index)
{
    struct handle handle = {.kind = kind};
    memcpy(&handle.value, (const char *)values + index * sizeof handle.value, sizeof handle.value);
    return handle;
}

CUresult handles_admit(enum handle_kind kind, const void *values, size_t count)
{
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; values && !result && i < count; i++)
        result = handle_admit(element(kind, values, i));
    return result;
}

static void set_owner(struct record *record, struct record *owner)
{
    if (record->owner) {
        *record->link = record->next;
        if (record->next)
            record->next->link = record->link;
    }
    record->owner = owner;
    if (owner) {
        record->link = &owner->belongings;
        record->next = owner->belongings;
        if (record->next)
            record->next->link = &record->next;
        owner->belongings = record;
    }
}

static struct record *create(struct handle handle)
{
    struct record *record = calloc(1, sizeof *record);
    if (!record || !handle_map_put(&records[handle.kind], handle.value, record)) {
        log_error("a worker is ending: there is no memory to record a handle");
        _exit(EXIT_FAILURE);
    }
    record->handle = handle;
    return record;
}

void handle_record(struct handle handle, enum route route, struct handle owner)
{
    if (!handle.value)
        return;
    pthread_mutex_lock(&lock);
    struct record *record = find(handle);
    if (!record)
        record = create(handle);
    record->moment = ++now;
    record->references += route == ROUTE_COUNTED || !record->references;
    record->lasting |= route == ROUTE_LASTING;
    struct record *new_owner = record->lasting ? NULL : find(owner);
    if ((route == ROUTE_OWNED || route == ROUTE_LASTING) && new_owner != record)
        set_owner(record, new_owner);
    pthread_mutex_unlock(&lock);
}

void handles_record(enum handle_kind kind, const void *values, size_t count, enum route route,
                    struct handle owner)
{
    for (size_t i = 0; values && i < count; i++)
        handle_record(element(kind, values, i), route, owner);
}

struct handle handle_owner(struct handle handle)
{
    pthread_mutex_lock(&lock);
    const struct record *record = find(handle);
    struct handle owner = record && record->owner ? record->owner->handle : NO_HANDLE;
    pthread_mutex_unlock(&lock);
    return owner;
}

uint64_t handles_moment(void)
{
    return now;
}

// Drops it and all that it owns, from the leaves up. What is younger than the moment is set free.
static void drop(struct record *root, uint64_t moment)
{
    set_owner(root, NULL);
    for (struct record *at = root; at;) {
        struct record *owner = at->owner;
        if (at->belongings && at->belongings->moment > moment) {
            set_owner(at->belongings, NULL);
        } else if (at->belongings) {
            at = at->belongings;
        } else {
            set_owner(at, NULL);
            handle_map_take(&records[at->handle.kind], at->handle.value);
            atomic_store_explicit(recent_place(at->handle), 0, memory_order_relaxed);
            free(at);
            at = owner;
        }
    }
}

void handle_retire(struct handle handle, uint64_t moment)
{
    pthread_mutex_lock(&lock);
    struct record *record = find(handle);
    if (record && !record->lasting && record->moment <= moment)
        drop(record, moment);
    pthread_mutex_unlock(&lock);
}

void handle_retire_belongings(struct handle owner, uint64_t moment)
{
    pthread_mutex_lock(&lock);
    struct record *record = find(owner);
    for (struct record *at = record ? record->belongings : NULL, *next; at; at = next) {
        next = at->next;
        if (at->moment <= moment)
            drop(at, moment);
    }
    pthread_mutex_unlock(&lock);
}

void handle_release(struct handle handle)
{
    pthread_mutex_lock(&lock);
    struct record *record = find(handle);
    if (record && !record->lasting && !--record->references)
        drop(record, now);
    pthread_mutex_unlock(&lock);
}
