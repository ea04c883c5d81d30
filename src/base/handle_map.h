// A hash map from non-zero 64-bit keys to non-null pointers. All zeros is an empty map. No locking.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct handle_map {
    struct handle_slot *slots;
    size_t capacity; // zero or a power of two
    size_t count;
};

void *handle_map_get(const struct handle_map *map, uint64_t key);

// Replaces any value the key had. False if memory ran out.
bool handle_map_put(struct handle_map *map, uint64_t key, void *value);

// Returns the value that was removed, or NULL.
void *handle_map_take(struct handle_map *map, uint64_t key);

// Removes each entry for which `drop` returns true; `drop` may free the value. An entry that stays
// may be offered twice.
void handle_map_sweep(struct handle_map *map, bool (*drop)(void *value, void *argument),
                      void *argument);

// Removes every entry and passes its value to free().
void handle_map_free_all(struct handle_map *map);

// Removes every entry, and frees only the map's own memory.
void handle_map_release(struct handle_map *map);
