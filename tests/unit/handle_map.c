#include "base/handle_map.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "unit.h"

#define KEYS 300

// A key's value is the address of its own flag in the model.
static bool present[KEYS];

static bool drop_multiples(void *value, void *argument)
{
    bool *flag = value;
    bool drop = (uint64_t)(flag - present) % *(uint64_t *)argument == 0;
    EXPECT(*flag); // a dropped entry is never offered again
    *flag = !drop;
    return drop;
}

static bool drop_all(void *value, void *argument)
{
    return value != argument;
}

static void expect_model(const struct handle_map *map, const uint64_t *keys)
{
    size_t count = 0;
    for (size_t i = 0; i < KEYS; i++) {
        EXPECT(handle_map_get(map, keys[i]) == (present[i] ? &present[i] : NULL));
        count += present[i];
    }
    EXPECT(map->count == count);
}

PROPERTY(handle_map_agrees_with_a_model)
{
    struct handle_map map = {0};
    uint64_t keys[KEYS];
    for (uint64_t i = 0; i < KEYS; i++) // like addresses, and like small numbers
        keys[i] = i % 2 ? random_word(&dice) << 20 | i << 9 : i + 1;
    for (int step = 0; step < 30000; step++) {
        uint64_t i = random_below(&dice, min_u64(KEYS, 4 + (uint64_t)step / 40));
        if (step % 500 == 499) {
            uint64_t divisor = 2 + random_below(&dice, 4);
            handle_map_sweep(&map, drop_multiples, &divisor);
            for (uint64_t k = 0; k < KEYS; k += divisor)
                EXPECT(!present[k]);
        } else if (random_below(&dice, 3)) {
            EXPECT(handle_map_put(&map, keys[i], &present[i]));
            present[i] = true;
        } else {
            EXPECT(handle_map_take(&map, keys[i]) == (present[i] ? &present[i] : NULL));
            present[i] = false;
        }
        if (step % 20 == 19)
            expect_model(&map, keys);
    }
    handle_map_sweep(&map, drop_all, NULL);
    EXPECT(map.count == 0);
    handle_map_free_all(&map);
}

TEST(handle_map_replaces_values_and_has_no_key_zero)
{
    struct handle_map map = {0};
    int replaced;
    void *kept = malloc(1);
    EXPECT(!handle_map_get(&map, 1) && !handle_map_take(&map, 1));
    EXPECT(!handle_map_put(&map, 0, &replaced));
    EXPECT(handle_map_put(&map, 1, &replaced) && handle_map_put(&map, 1, kept));
    EXPECT(map.count == 1 && handle_map_get(&map, 1) == kept);
    EXPECT(!handle_map_get(&map, 0) && !handle_map_take(&map, 0) && map.count == 1);
    handle_map_free_all(&map);
    EXPECT(!handle_map_get(&map, 1));
}
