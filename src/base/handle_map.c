#include "base/handle_map.h"

#include <stdlib.h>

#include "base/numbers.h"

#define FIRST_CAPACITY 16

struct handle_slot {
    uint64_t key; // zero when empty
    void *value;
};

static size_t home_of(const struct handle_map *map, uint64_t key)
{
    return hash_word(0, key) & (map->capacity - 1);
}

// The slot that holds the key, or the empty one where it belongs.
static struct handle_slot *slot_for(const struct handle_map *map, uint64_t key)
{
    size_t at = home_of(map, key);
    while (map->slots[at].key && map->slots[at].key != key)
        at = (at + 1) & (map->capacity - 1);
    return &map->slots[at];
}

void *handle_map_get(const struct handle_map *map, uint64_t key)
{
    return map->count ? slot_for(map, key)->value : NULL;
}

static bool grow(struct handle_map *map)
{
    struct handle_map grown = {.capacity = max_u64(FIRST_CAPACITY, 2 * map->capacity),
                               .count = map->count};
    grown.slots = calloc(grown.capacity, sizeof *grown.slots);
    if (!grown.slots)
        return false;
    for (size_t i = 0; i < map->capacity; i++)
        if (map->slots[i].key)
            *slot_for(&grown, map->slots[i].key) = map->slots[i];
    free(map->slots);
    *map = grown;
    return true;
}

bool handle_map_put(struct handle_map *map, uint64_t key, void *value)
{
    if (!key || (2 * (map->count + 1) > map->capacity && !grow(map)))
        return false;
    struct handle_slot *slot = slot_for(map, key);
    map->count += !slot->key;
    *slot = (struct handle_slot){key, value};
    return true;
}

// Moves later entries back into the hole, so that no probe stops short of its key.
static void empty_slot(struct handle_map *map, size_t hole)
{
    size_t mask = map->capacity - 1;
    for (size_t at = (hole + 1) & mask; map->slots[at].key; at = (at + 1) & mask) {
        if (((at - home_of(map, map->slots[at].key)) & mask) >= ((at - hole) & mask)) {
            map->slots[hole] = map->slots[at];
            hole = at;
        }
    }
    map->slots[hole] = (struct handle_slot){0};
    map->count--;
}

void *handle_map_take(struct handle_map *map, uint64_t key)
{
    if (!map->count)
        return NULL;
    struct handle_slot *slot = slot_for(map, key);
    void *value = slot->value;
    if (slot->key)
        empty_slot(map, (size_t)(slot - map->slots));
    return value;
}

void handle_map_sweep(struct handle_map *map, bool (*drop)(void *value, void *argument),
                      void *argument)
{
    for (size_t at = 0; at < map->capacity; at++)
        while (map->slots[at].key && drop(map->slots[at].value, argument))
            empty_slot(map, at);
}

void handle_map_free_all(struct handle_map *map)
{
    for (size_t at = 0; at < map->capacity; at++)
        free(map->slots[at].value);
    free(map->slots);
    *map = (struct handle_map){0};
}

void handle_map_release(struct handle_map *map)
{
    free(map->slots);
    *map = (struct handle_map){0};
}
