#include "coherence/publisher.h"

#include <stdlib.h>

#define PASS_LIMIT 4
#define PASS_LIMIT_FOR_LONE_WORDS 16
#define HELD_LIMIT (1 << 20) // blocks; more go with the runs
#define FLAG_LIMIT (1 << 16)

struct held {
    struct change change;
    uint8_t ranks[CHANGE_WORDS];
    uint8_t lone_words; // a bit for each; these two are only of what was just found
    uint8_t likely_flags;
};

static bool always(void *value, void *unused)
{
    (void)value, (void)unused;
    return true;
}

void publisher_note_flags(struct publisher *publisher, struct span bytes, enum rank rank)
{
    if (publisher->flags.count >= FLAG_LIMIT)
        handle_map_sweep(&publisher->flags, always, NULL);
    for (uint64_t at = round_down(bytes.start, sizeof at); at < span_end(bytes); at += sizeof at)
        handle_map_put(&publisher->flags, at + 1, (void *)(uintptr_t)rank);
}

// For each 32-bit half: bit 0 if it changed, and bit 2 too if it did in its upper two bytes.
static uint64_t shapes_of(uint64_t mask)
{
    uint64_t pairs = (mask | mask >> 1) & 0x5555555555555555;
    return pairs | (pairs >> 2 & 0x1111111111111111);
}

// A run of 32-bit values may end in the middle of a word.
static bool is_lone(uint8_t shape, uint8_t left, uint8_t right)
{
    unsigned lower = shape & 0x0f;
    unsigned upper = shape >> 4;
    return shape != left && shape != right &&
           ((lower && lower != left >> 4U) || (upper && upper != (right & 0x0fU)));
}

// `before` and `after` are the shapes of the blocks beside it.
static bool rank_words(const struct publisher *publisher, struct held *block, uint64_t before,
                       uint64_t after, enum rank base)
{
    uint64_t shapes = shapes_of(block->change.mask);
    uint64_t left = shapes << 8 | before >> 56;
    uint64_t right = shapes >> 8 | after << 56;
    uint64_t unlike = (shapes ^ left) | (shapes ^ right);
    bool any = false;
    for (size_t i = 0; i < CHANGE_WORDS && (unlike || publisher->flags.count); i++) {
        uint8_t shape = (uint8_t)(shapes >> 8 * i);
        uintptr_t rank =
            (uintptr_t)handle_map_get(&publisher->flags, block->change.address + 8 * i + 1);
        if (shape && (rank || is_lone(shape, (uint8_t)(left >> 8 * i), (uint8_t)(right >> 8 * i))))
            block->lone_words |= 1U << i;
        if (!rank && (uint8_t)(unlike >> 8 * i))
            rank = base + ((shape & 0x0f) == 0x01 || (shape & 0xf0) == 0x10);
        block->likely_flags |= (rank > base) << i;
        any |= (block->ranks[i] = shape ? (uint8_t)rank : RANK_RUN);
    }
    return any;
}

static struct held *held_block(struct publisher *publisher, uint64_t address, bool adds)
{
    size_t number = (uintptr_t)handle_map_get(&publisher->held_blocks, address + 1);
    if (number || !adds)
        return number ? &publisher->held[number - 1] : NULL;
    if (publisher->held_count == publisher->held_capacity) {
        size_t capacity = max_u64(2 * publisher->held_capacity, CHANGE_BYTES);
        struct held *grown =
            capacity <= HELD_LIMIT ? realloc(publisher->held, capacity * sizeof *grown) : NULL;
        if (!grown)
            return NULL;
        publisher->held = grown;
        publisher->held_capacity = capacity;
    }
    if (!handle_map_put(&publisher->held_blocks, address + 1, (void *)(publisher->held_count + 1)))
        return NULL;
    publisher->held[publisher->held_count] = (struct held){.change.address = address};
    return &publisher->held[publisher->held_count++];
}

static uint64_t mask_of_word(size_t index)
{
    return (uint64_t)0xff << 8 * index;
}

// A pass that follows a new flag may be finding that flag's data, a counter's last value too.
static bool postpones_counters(const struct publisher *publisher)
{
    return publisher->passes + 1 >=
           (publisher->last_findings.new_lone_word ? PASS_LIMIT_FOR_LONE_WORDS : PASS_LIMIT);
}

// Notes each lone word. Given the block's baseline as it was before the search, it puts running
// counters back as if they had not been looked at.
static void sort_lone_words(struct findings *findings, const struct held *held, struct held *found,
                            uint64_t *baseline, const uint64_t *earlier)
{
    for (size_t i = 0; i < CHANGE_WORDS; i++) {
        if (!(found->lone_words >> i & 1))
            continue;
        bool is_new = !held || !(held->change.mask & found->change.mask & mask_of_word(i));
        if (!is_new && earlier && found->likely_flags >> i & 1) {
            baseline[i] = earlier[i];
            found->change.mask &= ~mask_of_word(i);
        } else {
            findings->lone_word = true;
            findings->new_lone_word |= is_new;
        }
    }
}

// A word that is held already stays so, or its newer value would go first.
static void hold(struct held *held, struct held *found, struct change *run)
{
    for (size_t i = 0; i < CHANGE_WORDS; i++) {
        held->ranks[i] = (uint8_t)max_u64(held->ranks[i], found->ranks[i]);
        if (held->ranks[i])
            run->mask &= ~mask_of_word(i);
    }
    held->change.mask |= found->change.mask &= ~run->mask;
    change_apply((struct replica){run->address, (uint8_t *)held->change.words, NULL},
                 &found->change);
}

size_t publisher_search(struct publisher *publisher, struct replica from, struct span piece,
                        bool is_small, bool forced)
{
    struct change *changes = publisher->piece;
    uint64_t first = round_down(piece.start, CHANGE_BYTES);
    bool postpones = !forced && piece.size && postpones_counters(publisher);
    uint64_t *baseline = postpones ? (uint64_t *)(from.baseline + (first - from.start)) : NULL;
    if (postpones)
        memcpy(publisher->earlier_baseline, baseline,
               round_up(span_end(piece), CHANGE_BYTES) - first);
    size_t count = changes_collect(from, piece, forced, changes);
    bool any_run = false;
    uint64_t before = 0;
    for (struct change *at = changes; at < changes + count; at++) {
        bool has_next = at + 1 < changes + count && at[1].address == at->address + CHANGE_BYTES;
        struct held found = {.change = *at};
        bool stands_out =
            rank_words(publisher, &found, before, has_next ? shapes_of(at[1].mask) : 0,
                       is_small ? RANK_IN_SMALL_RANGE : RANK_IN_LARGE_RANGE);
        struct held *held = held_block(publisher, at->address, stands_out);
        before = has_next ? shapes_of(at->mask) : 0;
        size_t index = (at->address - first) / sizeof *baseline;
        if (found.lone_words)
            sort_lone_words(&publisher->findings, held, &found, postpones ? baseline + index : NULL,
                            postpones ? publisher->earlier_baseline + index : NULL);
        if (held)
            hold(held, &found, at);
        publisher->findings.any_word |= stands_out;
        any_run |= at->mask != 0;
    }
    if (any_run)
        publisher->send(changes, count);
    return count;
}

bool publisher_wants_pass(struct publisher *publisher)
{
    struct findings found = publisher->last_findings = publisher->findings;
    publisher->findings = (struct findings){0};
    return found.any_word &&
           ++publisher->passes < (found.lone_word ? PASS_LIMIT_FOR_LONE_WORDS : PASS_LIMIT);
}

void publisher_flush(struct publisher *publisher)
{
    size_t count = 0;
    for (unsigned rank = RANK_RUN + 1; rank < RANK_COUNT; rank++) {
        for (size_t number = 0; number < publisher->held_count; number++) {
            const struct held *held = &publisher->held[number];
            uint64_t mask = 0;
            for (size_t i = 0; i < CHANGE_WORDS; i++)
                mask |= held->ranks[i] == rank ? mask_of_word(i) : 0;
            if (!mask)
                continue;
            if (count == COUNT_OF(publisher->piece)) {
                publisher->send(publisher->piece, count);
                count = 0;
            }
            publisher->piece[count] = held->change;
            publisher->piece[count++].mask &= mask;
        }
    }
    if (count)
        publisher->send(publisher->piece, count);
    while (publisher->held_count)
        handle_map_take(&publisher->held_blocks,
                        publisher->held[--publisher->held_count].change.address + 1);
    publisher->passes = 0;
}

bool publisher_poll_is_due(struct publisher *publisher, bool is_small)
{
    struct pace *pace = &publisher->paces[is_small];
    return (pace->began = clock_ns()) >= pace->due;
}

void publisher_end_poll(struct publisher *publisher, bool is_small)
{
    struct pace *pace = &publisher->paces[is_small];
    int64_t now = clock_ns();
    pace->due = now + (int64_t)(is_small ? max_u64(10 * NS_PER_US, 4 * (now - pace->began))
                                         : max_u64(250 * NS_PER_MS, 100 * (now - pace->began)));
}
