#include "coherence/changes.h"

#include <stdalign.h>

#include "unit.h"

#define BYTES 1024

struct copy {
    alignas(CHANGE_BYTES) uint8_t memory[BYTES];
    uint8_t baseline[BYTES];
};

static size_t send(struct copy *from, struct copy *to, struct span bytes, bool forced)
{
    struct change changes[BYTES / CHANGE_BYTES];
    size_t count =
        changes_collect((struct replica){0, from->memory, from->baseline}, bytes, forced, changes);
    for (size_t i = 0; i < count; i++)
        change_apply((struct replica){0, to->memory, to->baseline}, &changes[i]);
    return count;
}

static struct span any_span(void)
{
    uint64_t start = random_below(&dice, BYTES);
    return (struct span){start, 1 + random_below(&dice, BYTES - start)};
}

PROPERTY(changes_from_both_sides_lose_no_neighbouring_byte)
{
    static struct copy copies[2];
    uint8_t model[BYTES] = {0};
    for (int round = 0; round < 500; round++) {
        for (int write = 0; write < 40; write++) {
            size_t at = random_below(&dice, BYTES);
            model[at] = copies[(at + round) % 2].memory[at] = (uint8_t)random_word(&dice);
        }
        send(&copies[round % 2], &copies[!(round % 2)], any_span(), false);
        send(&copies[0], &copies[1], (struct span){0, BYTES}, false);
        send(&copies[1], &copies[0], (struct span){0, BYTES}, false);
        EXPECT(!memcmp(copies[0].memory, model, BYTES) && !memcmp(copies[1].memory, model, BYTES));
        EXPECT(!send(&copies[0], &copies[1], (struct span){0, BYTES}, false));
    }
}

PROPERTY(forced_changes_cover_exactly_their_span)
{
    for (int round = 0; round < 500; round++) {
        struct copy from = {0};
        struct copy to = {0};
        struct span bytes = any_span();
        memset(to.memory, 1, BYTES);
        send(&from, &to, bytes, true);
        for (size_t at = 0; at < BYTES; at++)
            EXPECT(to.memory[at] == (at - bytes.start >= bytes.size));
    }
}
