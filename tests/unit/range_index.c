#include "base/range_index.h"
#include "unit.h"

#define SPACE 400

static uint32_t tag_of(const struct span *span, uint64_t unit)
{
    return span->size / unit % 3;
}

// The model says which span holds each unit of a small space.
static void check_against_model(uint64_t origin, uint64_t unit)
{
    static struct span spans[SPACE];
    struct span *owner[SPACE] = {0};
    struct range_index index = {0};
    for (int step = 0; step < 20000; step++) {
        uint64_t at = random_below(&dice, SPACE);
        uint64_t end = min_u64(SPACE, at + 1 + random_size(&dice, 5));
        struct span *first = NULL;
        for (uint64_t i = at; i < end && !first; i++)
            first = owner[i];
        struct span asked = {origin + at * unit, (end - at) * unit};
        EXPECT(range_index_find(&index, asked.start) == owner[at]);
        EXPECT(range_index_first(&index, asked.start, asked.start + asked.size) == first);
        bool inside = owner[at] && owner[at] == owner[end - 1];
        EXPECT(range_index_tag(&index, asked.start, asked.size) ==
               (inside ? tag_of(owner[at], unit) : 0));
        if (!first) {
            spans[at] = asked;
            EXPECT(range_index_add(&index, &spans[at]));
            range_index_set_tag(&index, &spans[at], tag_of(&asked, unit));
            for (uint64_t i = at; i < end; i++)
                owner[i] = &spans[at];
        } else if (random_below(&dice, 3)) {
            EXPECT(!range_index_add(&index, &asked));
        } else {
            range_index_remove(&index, first);
            for (uint64_t i = 0; i < first->size / unit; i++)
                owner[(first->start - origin) / unit + i] = NULL;
            EXPECT(!range_index_find(&index, first->start));
            EXPECT(!range_index_tag(&index, first->start, 1));
        }
    }
    for (struct span *left; (left = range_index_first(&index, 0, UINT64_MAX));)
        range_index_remove(&index, left);
    EXPECT(!index.blocks);
}

PROPERTY(range_index_agrees_with_a_model_at_both_ends_of_the_address_space)
{
    check_against_model(0, 1);
    check_against_model(UINT64_MAX - SPACE, 1);
}

PROPERTY(range_index_agrees_with_a_model_where_neighbours_lie_gibibytes_apart)
{
    check_against_model(GIB, 64 * MIB);
}

PROPERTY(range_index_gives_the_tags_of_evenly_spaced_spans_as_some_change)
{
    static struct span spans[SPACE];
    uint32_t tags[SPACE]; // zero for a span that is out
    struct range_index index = {0};
    const uint64_t size = 1 + random_below(&dice, 4);
    const uint64_t stride = size + random_below(&dice, 3);
    for (size_t i = 0; i < SPACE; i++) {
        spans[i] = (struct span){GIB + i * stride, size};
        EXPECT(range_index_add(&index, &spans[i]));
        range_index_set_tag(&index, &spans[i], tags[i] = 1);
    }
    for (int change = 0; change < 30; change++) {
        for (uint64_t at = 0; at < SPACE * stride; at++) {
            uint64_t asked = 1 + random_below(&dice, size);
            EXPECT(range_index_tag(&index, GIB + at, asked) ==
                   (at % stride + asked <= size ? tags[at / stride] : 0));
        }
        size_t changed = random_below(&dice, SPACE);
        range_index_remove(&index, &spans[changed]);
        tags[changed] = (uint32_t)random_below(&dice, 3);
        EXPECT(!tags[changed] || range_index_add(&index, &spans[changed]));
        range_index_set_tag(&index, &spans[changed], tags[changed]);
    }
    for (size_t i = 0; i < SPACE; i++)
        range_index_remove(&index, &spans[i]);
    EXPECT(!index.blocks);
}

TEST(range_index_refuses_empty_and_wrapping_spans)
{
    struct range_index index = {0};
    EXPECT(!range_index_add(&index, &(struct span){100, 0}));
    EXPECT(!range_index_add(&index, &(struct span){UINT64_MAX - 3, 8}));
    EXPECT(!range_index_find(&index, 100) && !range_index_find(&index, UINT64_MAX));
    EXPECT(!range_index_first(&index, 0, UINT64_MAX));
}

TEST(range_index_finds_spans_that_were_added_in_rising_order)
{
    static struct span spans[SPACE];
    struct range_index index = {0};
    for (size_t i = 0; i < SPACE; i++) {
        spans[i] = (struct span){8 * GIB * (i + 1), 6 * GIB};
        EXPECT(range_index_add(&index, &spans[i]));
        range_index_set_tag(&index, &spans[i], (uint32_t)i + 1);
    }
    for (size_t i = 0; i < SPACE; i++) {
        EXPECT(range_index_find(&index, spans[i].start + 5 * GIB) == &spans[i]);
        EXPECT(range_index_tag(&index, spans[i].start + GIB, GIB) == i + 1);
        EXPECT(!range_index_tag(&index, spans[i].start + GIB, 6 * GIB));
        range_index_remove(&index, &spans[i]);
    }
}
