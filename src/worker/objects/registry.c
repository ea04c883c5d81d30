#include "worker/objects/registry.h"

#include <assert.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/handle_map.h"
#include "base/log.h"
#include "base/range_index.h"

_Atomic uint64_t recent_handles[HANDLE_KINDS][RECENT_HANDLES];
_Atomic size_t object_counts[HANDLE_KINDS];

static void (*subscribers[5])(const struct object *object);

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct handle_map objects[HANDLE_KINDS];
static struct range_index device_memory;
static struct object *ended, **last_ended = &ended; // since the lock was taken
static _Atomic uint64_t now;

void objects_subscribe(void (*on_end)(const struct object *object))
{
    size_t count = 0;
    while (subscribers[count])
        count++;
    assert(count + 1 < COUNT_OF(subscribers));
    subscribers[count] = on_end;
}

static struct object *find(struct handle handle)
{
    assert(pthread_mutex_trylock(&lock) == EBUSY);
    return handle.value ? handle_map_get(&objects[handle.kind], handle.value) : NULL;
}

struct object *object_lock(struct handle handle)
{
    pthread_mutex_lock(&lock);
    return find(handle);
}

void objects_unlock(void)
{
    struct object *next = ended;
    *(last_ended = &ended) = NULL;
    pthread_mutex_unlock(&lock);
    for (struct object *object; (object = next); free(object)) {
        next = object->next;
        for (size_t i = 0; subscribers[i]; i++)
            subscribers[i](object);
        if (object->release_data)
            object->release_data(object->data);
    }
}

bool handle_look_up(struct handle handle)
{
    const struct object *object = object_lock(handle);
    bool known = object && object->references;
    if (known)
        atomic_store_explicit(recent_place(handle), handle.value, memory_order_relaxed);
    objects_unlock();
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

static void set_owner(struct object *object, struct object *owner)
{
    if (object->owner) {
        *object->link = object->next;
        if (object->next)
            object->next->link = object->link;
    }
    object->owner = owner;
    if (owner) {
        object->link = &owner->children;
        object->next = owner->children;
        if (object->next)
            object->next->link = &object->next;
        owner->children = object;
    }
}

static void *or_end_worker(void *allocated)
{
    if (!allocated) {
        log_error("a worker is ending: there is no memory to record a handle");
        _exit(EXIT_FAILURE);
    }
    return allocated;
}

static void announce_end(struct object *object)
{
    object->next = NULL;
    *last_ended = object;
    last_ended = &object->next;
}

static void unlist(struct object *object)
{
    if (find(object->handle) != object)
        return;
    handle_map_take(&objects[object->handle.kind], object->handle.value);
    range_index_remove(&device_memory, &object->span);
    object_counts[object->handle.kind]--;
}

// One that is held stays listed, since its handle may be retained again.
static void end_childless(struct object *object)
{
    assert(!object->children);
    set_owner(object, NULL);
    object->references = 0;
    atomic_store_explicit(recent_place(object->handle), 0, memory_order_relaxed);
    for (struct object *held; object && !object->references && !object->holds; object = held) {
        if ((held = object->held))
            held->holds--;
        unlist(object);
        announce_end(object);
    }
}

// Ends all that it owns, from the leaves up. What is younger than the moment is set free.
static void end_children(struct object *root, uint64_t moment)
{
    for (struct object *at = root; at != root || at->children;) {
        struct object *owner = at->owner;
        if (at->children && at->children->moment > moment) {
            set_owner(at->children, NULL);
        } else if (at->children) {
            at = at->children;
        } else {
            end_childless(at);
            at = owner;
        }
    }
}

static void end(struct object *object, uint64_t moment)
{
    if (!object || object->lasting || !object->references || object->moment > moment)
        return;
    end_children(object, moment);
    end_childless(object);
}

static struct object *record(struct handle handle, enum route route, struct handle owner)
{
    struct object *object = find(handle);
    if (object && route == ROUTE_NEW && !object->lasting) {
        unlist(object);
        end(object, now);
        object = NULL;
    }
    bool is_first = !object;
    if (is_first) {
        object = or_end_worker(calloc(1, sizeof *object));
        object->handle = handle;
        or_end_worker(handle_map_put(&objects[handle.kind], handle.value, object) ? object : NULL);
        object_counts[handle.kind]++;
    }
    if (is_first || route != ROUTE_COUNTED)
        object->moment = ++now;
    object->references += route == ROUTE_COUNTED || !object->references;
    object->lasting |= route == ROUTE_LASTING;
    struct object *new_owner = object->lasting ? NULL : find(owner);
    if (route != ROUTE_FOUND && (is_first || route != ROUTE_COUNTED) && new_owner != object)
        set_owner(object, new_owner && new_owner->references ? new_owner : NULL);
    return object;
}

void handle_record(struct handle handle, enum route route, struct handle owner)
{
    pthread_mutex_lock(&lock);
    if (handle.value)
        record(handle, route, owner);
    objects_unlock();
}

void handles_record(enum handle_kind kind, const void *values, size_t count, enum route route,
                    struct handle owner)
{
    for (size_t i = 0; values && i < count; i++)
        handle_record(element(kind, values, i), route, owner);
}

static void end_within(struct span span, uint64_t moment)
{
    for (struct span *at;
         span.size && (at = range_index_first(&device_memory, span.start, span_end(span)));) {
        span = span_after(span, span_intersection(span, *at));
        end((struct object *)at, moment);
    }
}

void handle_record_memory(enum handle_kind kind, struct span span, struct handle owner)
{
    pthread_mutex_lock(&lock);
    if (span.start && span_end(span) > span.start) {
        end_within(span, now);
        struct object *object = record(HANDLE(kind, span.start), ROUTE_NEW, owner);
        object->span = span;
        or_end_worker(range_index_add(&device_memory, &object->span) ? object : NULL);
    }
    objects_unlock();
}

struct handle handle_owner(struct handle handle)
{
    const struct object *object = object_lock(handle);
    struct handle owner = object && object->owner ? object->owner->handle : NO_HANDLE;
    objects_unlock();
    return owner;
}

uint64_t handles_moment(void)
{
    return now;
}

void handle_retire(struct handle handle, uint64_t moment)
{
    end(object_lock(handle), moment);
    objects_unlock();
}

void handle_release(struct handle handle, uint64_t moment)
{
    struct object *object = object_lock(handle);
    if (object && object->references > 1 && object->moment <= moment)
        object->references--;
    else
        end(object, moment);
    objects_unlock();
}

void handles_retire_within(struct span span, uint64_t moment)
{
    pthread_mutex_lock(&lock);
    end_within(span, moment);
    objects_unlock();
}

void handle_empty(struct handle handle, uint64_t moment)
{
    struct object *object = object_lock(handle);
    if (object && object->is_live_context) {
        end_children(object, moment);
        announce_end(memcpy(or_end_worker(malloc(sizeof *object)), object, sizeof *object));
        object->is_live_context = false;
        object->charge = object->unpredicted = object->promised = 0;
    }
    objects_unlock();
}

void object_hold(struct handle holder, struct handle held)
{
    struct object *object = object_lock(holder);
    if (object && !object->held && (object->held = find(held)))
        object->held->holds++;
    objects_unlock();
}

void object_attach(struct handle handle, void *data, void (*release_data)(void *data))
{
    struct object *object = object_lock(handle);
    if (object) {
        object->data = data;
        object->release_data = release_data;
    }
    objects_unlock();
}

struct handle object_at(struct span bytes)
{
    pthread_mutex_lock(&lock);
    const struct object *object = (struct object *)range_index_find(&device_memory, bytes.start);
    struct handle handle = object && span_covers(object->span, bytes) ? object->handle : NO_HANDLE;
    objects_unlock();
    return handle;
}

static bool list_if_valid(void *value, void *next)
{
    const struct object *object = value;
    if (object->references)
        *(*(uint64_t **)next)++ = object->handle.value;
    return false;
}

uint64_t *objects_list(enum handle_kind kind)
{
    pthread_mutex_lock(&lock);
    uint64_t *values = calloc(objects[kind].count + 1, sizeof *values);
    if (values)
        handle_map_sweep(&objects[kind], list_if_valid, &(uint64_t *){values});
    objects_unlock();
    return values;
}
