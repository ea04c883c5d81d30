// A far end, fed through socket pairs with what no correct peer sends.
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "rig.h"

#define TARGET_BYTES 5000

static const struct greeting sound = {LINK_MAGIC, LINK_VERSION, 1, NEVER, 1, 0};

static struct link *victim;
static int sockets[2]; // the peer's ends of subflows 0 and 1
static char *target;

static void feed(unsigned subflow, const void *bytes, size_t size)
{
    for (size_t at = 0; at < size && !link_failure(victim);) {
        ssize_t sent = send(sockets[subflow], (const char *)bytes + at, size - at,
                            MSG_DONTWAIT | MSG_NOSIGNAL);
        at += sent > 0 ? sent : 0;
        link_advance(victim, NULL, 0, 0);
    }
}

static struct transport *connect_subflow(unsigned subflow)
{
    int pair[2];
    EXPECT(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
    sockets[subflow] = pair[0];
    return transport_plain(pair[1]);
}

static void start(struct greeting greeting)
{
    victim = link_start(connect_subflow(0),
                        &(struct link_options){.grace_ns = NEVER, .bulk_subflows = 1});
    link_adopt(victim, 1, connect_subflow(1));
    target = malloc(TARGET_BYTES);
    link_expect_bulk(victim, target, TARGET_BYTES);
    send_text(victim, "one message");
    feed(0, &greeting, sizeof greeting);
}

static void expect_failure(const char *cause)
{
    while (!link_failure(victim))
        link_advance(victim, NULL, 0, NEVER);
    EXPECT(failed_with(victim, cause));
    link_close(victim);
    close(sockets[0]);
    close(sockets[1]);
    free(target);
}

TEST(bad_greetings_end_the_link)
{
    static const struct {
        struct greeting greeting;
        const char *cause;
    } cases[] = {
        {{0x20544547, LINK_VERSION, 1, 1, 1, 0}, "malformed greeting"},
        {{LINK_MAGIC, 7, 1, 1, 1, 0}, "speaks version 7"},
        {{LINK_MAGIC, LINK_VERSION, 0, 1, 1, 0}, "malformed greeting"},
        {{LINK_MAGIC, LINK_VERSION, 1, -1, 1, 0}, "malformed greeting"},
        {{LINK_MAGIC, LINK_VERSION, 1, 1, 0, 0}, "malformed greeting"},
        {{LINK_MAGIC, LINK_VERSION, 1, 1, 1, 8}, "no message starts"},
        {{LINK_MAGIC, LINK_VERSION, 1, 1, 1, UINT64_MAX}, "no message starts"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        start(cases[i].greeting);
        expect_failure(cases[i].cause);
    }
}

TEST(bad_frames_end_the_link_and_spare_earlier_messages)
{
    static const struct {
        struct frame frame;
        const char *cause;
    } cases[] = {
        {{0, 0, 0}, "unknown kind"},
        {{FRAME_MESSAGE, 0, 0}, "impossible size"},
        {{FRAME_MESSAGE, LINK_MESSAGE_LIMIT + 1, 0}, "impossible size"},
        {{FRAME_CONSUMED, 0, 40}, "messages that were never sent"},
        {{FRAME_LANDED, 0, 1}, "bulk data that was never sent"},
        {{FRAME_DIAL, 1, 0}, "cannot be made"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        start(sound);
        struct {
            struct frame ping, frame;
            char text[8];
            struct frame bad;
        } stream = {{FRAME_CONSUMED, 0, 0}, {FRAME_MESSAGE, 5, 0}, "fine", cases[i].frame};
        feed(0, &stream, sizeof stream);
        await_text(victim, "fine");
        expect_failure(cases[i].cause);
    }
}

TEST(a_peer_that_ignores_the_room_ends_the_link)
{
    static struct frame message[MIB / sizeof(struct frame)] = {
        {FRAME_MESSAGE, MIB - sizeof(struct frame), 0}};
    start(sound);
    for (size_t sent = 0; sent < ROOM_BYTES + SLACK_BYTES + 2 * MIB; sent += MIB) {
        EXPECT(!link_failure(victim) || sent > ROOM_BYTES + SLACK_BYTES);
        feed(0, message, sizeof message);
    }
    expect_failure("more messages than there is room for");
}

TEST(bad_pieces_end_the_link)
{
    static const struct {
        struct label label;
        const char *cause;
    } cases[] = {
        {{1, TARGET_BYTES, 0}, "out of order"},
        {{0, UINT64_MAX, 0}, "where 5000 were expected"},
        {{0, TARGET_BYTES, UINT64_MAX}, "oversized compressed data"},
        {{0, TARGET_BYTES, 100}, "malformed compressed data"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char block[100];
        random_fill(&dice, block, sizeof block);
        start(sound);
        feed(1, &sound, sizeof sound);
        feed(1, &cases[i].label, sizeof cases[i].label);
        feed(1, block, sizeof block);
        expect_failure(cases[i].cause);
    }
    start(sound);
    feed(1, &(struct greeting){LINK_MAGIC, LINK_VERSION, 1, NEVER, 1, 1}, sizeof sound);
    expect_failure("bulk data that was never sent");
}

TEST(an_early_acknowledgement_does_not_free_a_source_in_use)
{
    static char source[4 * MIB];
    random_fill(&dice, source, sizeof source);
    start(sound);
    int buffer = 1;
    struct transport *narrow = connect_subflow(1);
    EXPECT(setsockopt(narrow->socket, SOL_SOCKET, SO_SNDBUF, &buffer, sizeof buffer) == 0);
    link_adopt(victim, 1, narrow);
    link_send_bulk(victim, source, sizeof source);
    feed(1, &sound, sizeof sound);
    char begun[sizeof sound + sizeof(struct label)];
    EXPECT(recv(sockets[1], begun, sizeof begun, MSG_WAITALL) == sizeof begun);
    feed(0, &(struct frame){FRAME_LANDED, 0, 1}, sizeof(struct frame));
    EXPECT(link_bulk_sent(victim) == 0);
    static char rest[PIECE_BYTES];
    EXPECT(recv(sockets[1], rest, sizeof rest, MSG_WAITALL) == sizeof rest);
    expect_failure("bulk data that it lacks");
}

PROPERTY(random_frames_end_only_the_link)
{
    for (int round = 0; round < 100; round++) {
        start(sound);
        while (!link_failure(victim)) {
            struct frame frame = {random_below(&dice, 8) ? 1 + random_below(&dice, 2)
                                                         : random_below(&dice, 8),
                                  random_size(&dice, 8), random_size(&dice, 6)};
            feed(0, &frame,
                 random_below(&dice, 16) ? sizeof frame : random_below(&dice, sizeof frame));
            size_t size;
            if (link_peek(victim, &size))
                EXPECT(size && size <= LINK_MESSAGE_LIMIT);
            link_consume(victim);
        }
        expect_failure("the peer");
    }
}
