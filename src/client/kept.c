#include "client/kept.h"

#include <stdlib.h>

#include "base/handle_map.h"

struct kept {
    struct kept *next;
    unsigned slot;
    size_t capacity;
    alignas(16) uint8_t bytes[];
};

// The driver reuses the addresses of its handles, which bounds this.
static struct handle_map lists; // owner + 1 -> a record that only heads its list

static struct kept *slot_with_room(uint64_t owner, unsigned slot, size_t capacity)
{
    struct kept *head = handle_map_get(&lists, owner + 1);
    if (!head) {
        head = calloc(1, sizeof *head);
        if (!head || !handle_map_put(&lists, owner + 1, head)) {
            free(head);
            return NULL;
        }
    }
    struct kept **link = &head->next;
    while (*link && (*link)->slot != slot)
        link = &(*link)->next;
    struct kept *old = *link;
    if (old && old->capacity >= capacity)
        return old;
    struct kept *grown = calloc(1, sizeof *grown + capacity);
    if (grown) {
        *grown = (struct kept){old ? old->next : NULL, slot, capacity};
        *link = grown;
        free(old);
    }
    return grown;
}

void *keep(uint64_t owner, unsigned slot, const void *bytes, size_t size, size_t spare)
{
    state_lock();
    struct kept *kept = slot_with_room(owner, slot, size + spare);
    if (kept && size && memcmp(kept->bytes, bytes, size) != 0) // another thread may be reading it
        memcpy(kept->bytes, bytes, size);
    state_unlock();
    return kept ? kept->bytes : NULL;
}

void keep_no_longer(uint64_t owner)
{
    state_lock();
    struct kept *kept = handle_map_take(&lists, owner + 1);
    state_unlock();
    while (kept) {
        struct kept *next = kept->next;
        free(kept);
        kept = next;
    }
}

void *take_kept(struct call *call, uint64_t owner, unsigned slot)
{
    size_t size;
    const void *bytes = take_sized_blob(&call->reply, &size);
    return bytes ? keep(owner, slot, bytes, size, 0) : NULL;
}
