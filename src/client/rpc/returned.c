#include "client/rpc/returned.h"

#include <stdlib.h>

#include "base/handle_map.h"

struct returned {
    struct returned *next;
    unsigned slot;
    size_t capacity;
    alignas(16) uint8_t bytes[];
};

// The driver reuses the addresses of its handles, which bounds this.
static struct handle_map lists; // owner + 1 -> a record that only heads its list

static struct returned *slot_with_room(uint64_t owner, unsigned slot, size_t capacity)
{
    struct returned *head = handle_map_get(&lists, owner + 1);
    if (!head) {
        head = calloc(1, sizeof *head);
        if (!head || !handle_map_put(&lists, owner + 1, head)) {
            free(head);
            return NULL;
        }
    }
    struct returned **link = &head->next;
    while (*link && (*link)->slot != slot)
        link = &(*link)->next;
    struct returned *old = *link;
    if (old && old->capacity >= capacity)
        return old;
    struct returned *grown = calloc(1, sizeof *grown + capacity);
    if (grown) {
        *grown = (struct returned){old ? old->next : NULL, slot, capacity};
        *link = grown;
        free(old);
    }
    return grown;
}

void *returned_store(uint64_t owner, unsigned slot, const void *bytes, size_t size, size_t spare)
{
    state_lock();
    struct returned *copy = slot_with_room(owner, slot, size + spare);
    if (copy && size && memcmp(copy->bytes, bytes, size) != 0) // another thread may be reading it
        memcpy(copy->bytes, bytes, size);
    state_unlock();
    return copy ? copy->bytes : NULL;
}

void returned_drop(uint64_t owner)
{
    state_lock();
    struct returned *copy = handle_map_take(&lists, owner + 1);
    state_unlock();
    while (copy) {
        struct returned *next = copy->next;
        free(copy);
        copy = next;
    }
}

void *take_returned(struct call *call, uint64_t owner, unsigned slot)
{
    size_t size;
    const void *bytes = take_sized_blob(&call->reply, &size);
    return bytes ? returned_store(owner, slot, bytes, size, 0) : NULL;
}
