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
