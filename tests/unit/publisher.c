#include "coherence/publisher.h"

#include <stdalign.h>

#include "unit.h"

#define WORDS 4096
#define RUN_WORDS 100

static alignas(CHANGE_BYTES) uint32_t writer[WORDS], baseline[WORDS], reader[WORDS];
static size_t flag, data;

static void store(const struct change *changes, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        change_apply((struct replica){0, (uint8_t *)reader, NULL}, &changes[i]);
        EXPECT(reader[flag] != writer[flag] ||
               !memcmp(reader + data, writer + data, RUN_WORDS * sizeof *reader));
    }
}

static void write_data_and_flag(void)
{
    for (size_t i = 0; i < RUN_WORDS; i++)
        writer[data + i] ^= 0x01010101;
    writer[flag]++;
}

// The writer gets in anywhere in the first pass, and so perhaps between the data and the flag.
PROPERTY(a_flag_is_never_stored_before_its_data)
{
    static struct publisher publisher = {.send = store};
    const struct replica from = {0, (uint8_t *)writer, (uint8_t *)baseline};
    const size_t piece = 16 * CHANGE_BYTES;
    for (int round = 0; round < 500; round++) {
        data = random_below(&dice, WORDS - RUN_WORDS);
        do
            flag = random_below(&dice, WORDS);
        while (flag + 4 - data < RUN_WORDS + 8);
        size_t moment = random_below(&dice, sizeof writer / piece);
        size_t pieces = 0;
        for (int search = 0; search < 2; search++) {
            do {
                for (size_t at = 0; at < sizeof writer; at += piece) {
                    if (pieces++ == moment)
                        write_data_and_flag();
                    publisher_search(&publisher, from, (struct span){at, piece}, true, false);
                }
            } while (publisher_wants_pass(&publisher));
            publisher_flush(&publisher);
        }
        EXPECT(!memcmp(reader, writer, sizeof reader));
    }
}

static void search_all(struct publisher *publisher, void (*write)(void))
{
    const struct replica from = {0, (uint8_t *)writer, (uint8_t *)baseline};
    const size_t piece = 16 * CHANGE_BYTES;
    do {
        for (size_t at = 0; at < sizeof writer; at += piece) {
            write();
            publisher_search(publisher, from, (struct span){at, piece}, true, false);
        }
    } while (publisher_wants_pass(publisher));
    publisher_flush(publisher);
}

static struct random *writers_dice;
static size_t written;

// Now and then the search is preempted, and the writer gets to the end.
static void write_slowly(void)
{
    size_t step = random_below(writers_dice, 100) ? random_below(writers_dice, 3) : RUN_WORDS;
    for (; step && written < RUN_WORDS; step--) {
        writer[data + written] ^= 0x01010101;
        writer[flag] += ++written == RUN_WORDS;
    }
}

static void store_once_written(const struct change *changes, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        change_apply((struct replica){0, (uint8_t *)reader, NULL}, &changes[i]);
        EXPECT(written < RUN_WORDS || reader[flag] != writer[flag] ||
               !memcmp(reader + data, writer + data, RUN_WORDS * sizeof *reader));
    }
}

// Every pass finds more of the data, so the flag may turn up in any of them.
PROPERTY(a_flag_follows_data_that_is_written_slowly)
{
    static struct publisher publisher = {.send = store_once_written};
    writers_dice = &dice;
    for (int round = 0; round < 2000; round++) {
        data = random_below(&dice, WORDS / 2);
        flag = data + RUN_WORDS + 8 + random_below(&dice, WORDS / 4);
        written = 0;
        while (written < RUN_WORDS || memcmp(reader, writer, sizeof reader) != 0)
            search_all(&publisher, write_slowly);
    }
}

enum {
    COUNTER = WORDS / 2 + 500,
    DONE = WORDS - 100,
    ITEMS = WORDS / 2
};

static void store_plainly(const struct change *changes, size_t count)
{
    for (size_t i = 0; i < count; i++)
        change_apply((struct replica){0, (uint8_t *)reader, NULL}, &changes[i]);
}

static void append_an_item(void)
{
    if (writer[COUNTER] < ITEMS) {
        writer[writer[COUNTER]] = UINT32_MAX;
        writer[COUNTER]++;
    } else {
        writer[DONE] = 1;
    }
}

// The writer never pauses until it is done, so no search settles before that.
PROPERTY(a_counter_never_runs_ahead_of_its_items_nor_behind_the_flag_that_follows_it)
{
    static struct publisher publisher = {.send = store_plainly};
    for (int round = 0; round < 200; round++) {
        memset(writer, 0, sizeof writer);
        for (size_t early = random_below(&dice, ITEMS); early; early--)
            append_an_item();
        memset(baseline, 0, sizeof baseline);
        memset(reader, 0, sizeof reader);
        while (!reader[DONE]) {
            uint32_t before = reader[COUNTER];
            search_all(&publisher, append_an_item);
            EXPECT(!reader[COUNTER] || reader[reader[COUNTER] - 1] == UINT32_MAX);
            EXPECT(reader[DONE] ? reader[COUNTER] == ITEMS
                                : reader[COUNTER] > before || before == ITEMS);
        }
    }
}
