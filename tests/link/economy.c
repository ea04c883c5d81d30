// What a link spends: writes, connections, memory and bytes on the wire.
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "net/link/compression.h"
#include "rig.h"

// Pings, at a tenth of the grace or once a second, are writes too.
static uint64_t pings_since(int64_t began)
{
    return 2 * (1 + (clock_ns() - began) / NS_PER_S);
}

TEST(a_round_trip_is_two_writes_however_many_messages)
{
    rig_start(60 * NS_PER_S, 4);
    send_text(rig.near, "hello");
    await_text(rig.far, "hello");
    uint64_t before = rig.writes[0];
    int64_t began = clock_ns();
    for (int trip = 0; trip < 100; trip++) {
        for (int i = 0; i < 10; i++)
            send_text(rig.near, "call");
        for (int i = 0; i < 10; i++)
            await_text(rig.far, "call");
        send_text(rig.far, "reply");
        await_text(rig.near, "reply");
    }
    EXPECT(rig.writes[0] - before <= 200 + pings_since(began));
    EXPECT(rig.dials[0] == 0 && rig.dials[1] == 0);
    rig_stop();
}

static size_t fill(struct link *link, size_t size)
{
    size_t count = 0;
    for (; link_has_room(link); count++) {
        memset(link_compose(link, size), 1, size);
        link_commit(link, size);
    }
    return count;
}

static void drain(struct link *link, size_t count)
{
    for (size_t size; count; count--) {
        RUN_UNTIL(link_peek(link, &size));
        link_consume(link);
    }
}

TEST(room_comes_back_only_when_messages_are_consumed)
{
    rig_start(NS_PER_S, 1);
    size_t count = fill(rig.near, 100 * KIB), count_back = fill(rig.far, LINK_MESSAGE_LIMIT);
    EXPECT(count == ROOM_BYTES / message_span(100 * KIB) + 1);
    rig_run_for(1400 * NS_PER_MS);
    EXPECT(!link_failure(rig.near) && !link_failure(rig.far));
    EXPECT(!link_has_room(rig.near) && !link_has_room(rig.far));
    drain(rig.far, 1);
    RUN_UNTIL(link_has_room(rig.near));
    drain(rig.near, count_back);
    RUN_UNTIL(link_has_room(rig.far));
    rig_stop();
}

static bool is_resident(const void *address)
{
    unsigned char state = 0;
    mincore((char *)address - (uintptr_t)address % PAGE_BYTES, 1, &state);
    return state & 1;
}

TEST(buffers_are_reused_and_given_back_when_idle)
{
    enum {
        SIZE = 64 * KIB,
        MESSAGES = 2048
    };
    static const char *middles[MESSAGES];
    size_t distinct = 0;
    rig_start(2 * NS_PER_S, 1);
    for (int i = 0; i < MESSAGES; i++) {
        RUN_UNTIL(link_has_room(rig.near));
        char *space = memset(link_compose(rig.near, SIZE), 1, SIZE);
        link_commit(rig.near, SIZE);
        size_t size;
        RUN_UNTIL(link_peek(rig.far, &size));
        middles[i] = (i % 2 ? space : (const char *)link_peek(rig.far, &size)) + SIZE / 2;
        link_consume(rig.far);
        int earlier = 0;
        while (middles[earlier] != middles[i])
            earlier++;
        distinct += earlier == i;
    }
    EXPECT(distinct < MESSAGES / 4);
    for (int i = 0; i < MESSAGES; i++)
        RUN_UNTIL(!is_resident(middles[i]));
    send_text(rig.near, "awake");
    await_text(rig.far, "awake");
    rig_stop();
}

TEST(other_descriptors_are_reported_with_or_without_news)
{
    rig_start(60 * NS_PER_S, 1);
    struct pollfd others[] = {{eventfd(0, 0), POLLIN, POLLERR}, {eventfd(1, 0), POLLIN, 0}};
    link_advance(rig.near, others, 2, NEVER);
    EXPECT(others[0].revents == 0 && others[1].revents == POLLIN);
    send_text(rig.far, "news");
    link_advance(rig.far, NULL, 0, 0);
    others[0].revents = POLLERR;
    link_advance(rig.near, others, 1, NEVER);
    size_t size;
    EXPECT(others[0].revents == 0 && link_peek(rig.near, &size));
    // A message that the owner leaves lying is no longer news.
    int64_t began = clock_ns();
    link_advance(rig.near, others, 1, 20 * NS_PER_MS);
    EXPECT(clock_ns() - began >= 20 * NS_PER_MS);
    rig_stop();
}

TEST(small_transfers_spread_over_the_agreed_subflows)
{
    enum {
        SIZE = 100 * KIB,
        COUNT = 300
    };
    static char source[SIZE], targets[COUNT][SIZE];
    random_fill(&dice, source, SIZE);
    rig_start_unequal((struct link_options){.grace_ns = 60 * NS_PER_S, .bulk_subflows = 8},
                      (struct link_options){.grace_ns = 60 * NS_PER_S, .bulk_subflows = 3});
    for (int i = 0; i < COUNT; i++)
        link_send_bulk(rig.far, source, SIZE);
    // The far end asks for its subflows, and nothing finishes before it is expected.
    RUN_UNTIL(rig.bytes[3] > SIZE);
    EXPECT(link_bulk_sent(rig.far) == 0);
    for (int i = 0; i < COUNT; i++)
        link_expect_bulk(rig.near, targets[i], SIZE);
    while (link_bulk_received(rig.near) < COUNT)
        link_advance(rig.near, NULL, 0, NEVER);
    RUN_UNTIL(link_bulk_sent(rig.far) == COUNT);
    for (int i = 0; i < COUNT; i++)
        EXPECT(memcmp(targets[i], source, SIZE) == 0);
    for (int subflow = 1; subflow <= 3; subflow++)
        EXPECT(rig.bytes[subflow] >= COUNT / 3 * SIZE);
    EXPECT(rig.dials[4] == 0);
    rig_stop();
}

// Returns the share of the bytes that crossed the wire.
static double transfer(const char *source, size_t size)
{
    char *target = malloc(size);
    uint64_t before = rig.bytes[1], number = link_send_bulk(rig.near, source, size);
    link_expect_bulk(rig.far, target, size);
    RUN_UNTIL(link_bulk_sent(rig.near) == number);
    EXPECT(link_bulk_received(rig.far) == number && memcmp(source, target, size) == 0);
    free(target);
    return (double)(rig.bytes[1] - before) / size;
}

TEST(a_slow_link_compresses_only_what_shrinks)
{
    static char noise[2 * MIB], text[8 * MIB];
    random_fill(&dice, noise, sizeof noise);
    for (size_t at = 0; at < sizeof text; at += KIB)
        random_fill(&dice, text + at, KIB / 16);
    rig.ns_per_byte = 100;
    rig_start(60 * NS_PER_S, 1);
    EXPECT(transfer(noise, sizeof noise) >= 1);
    EXPECT(transfer(text, sizeof text) < 0.5);
    EXPECT(transfer(noise, sizeof noise) >= 1);
    rig_stop();
}

TEST(a_fast_link_is_not_worth_compressing_for)
{
    static char zeros[PIECE_BYTES];
    struct packer packer = {0};
    for (int piece = 0; piece < 100; piece++) {
        EXPECT(packer_pack(&packer, zeros, sizeof zeros) == 0);
        packer_note_wire(&packer, sizeof zeros, 1);
    }
    packer_note_wire(&packer, sizeof zeros, 60 * NS_PER_S);
    EXPECT(packer_pack(&packer, zeros, sizeof zeros) > 0);
    packer_close(&packer);
}
