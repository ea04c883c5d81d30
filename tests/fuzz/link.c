// What the far end of a link reads: greetings, frames, and the labels and LZ4 blocks of bulk. The
// input is a byte that picks the subflow, and then that subflow's stream.
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/clock.h"
#include "fuzz.h"
#include "net/link/format.h"

#define TARGET_BYTES 40
#define BULK_TIMEOUT_NS (20 * NS_PER_MS) // a greeting can make a subflow wait for another

struct feed {
    struct transport transport;
    struct input rest;
    size_t step; // the most that one read gives
    bool stays_open;
    atomic_bool is_over;
};

static const struct greeting sound = {LINK_MAGIC, LINK_VERSION, 1, NEVER, 1, 0};
static int always_ready;

static ssize_t feed_read(struct transport *transport, void *bytes, size_t size)
{
    struct feed *feed = (struct feed *)transport;
    if (!feed->rest.size)
        return feed->stays_open ? 0 : -1;
    size = min_u64(size, min_u64(feed->step, feed->rest.size));
    input_take(&feed->rest, bytes, size);
    return (ssize_t)size;
}

static ssize_t feed_write(struct transport *transport, const void *bytes, size_t size)
{
    (void)transport;
    (void)bytes;
    return (ssize_t)size;
}

static void feed_close(struct transport *transport)
{
    ((struct feed *)transport)->is_over = true;
}

static struct feed feed_of(struct input input, size_t step, bool stays_open)
{
    return (struct feed){{stays_open ? -1 : always_ready, feed_read, feed_write, feed_close},
                         input,
                         step,
                         stays_open,
                         false};
}

void fuzz_prepare(void)
{
    always_ready = open("/dev/zero", O_RDWR | O_CLOEXEC);
}

static void start_seed(uint8_t subflow)
{
    seed_add_byte(subflow);
    seed_add(&sound, sizeof sound);
}

void fuzz_write_seeds(void)
{
    static const char text[TARGET_BYTES] = "some bytes";
    static const char packed[] = "\x1f"
                                 "a\x01\x00\x0f\x50"
                                 "aaaaa"; // TARGET_BYTES times 'a'
    for (uint32_t kind = FRAME_MESSAGE; kind <= FRAME_ABORT; kind++) {
        start_seed(0);
        seed_add(&(struct frame){FRAME_MESSAGE, sizeof text - 1, 0}, sizeof(struct frame));
        seed_add(text, sizeof text);
        seed_add(&(struct frame){kind, 0, 0}, sizeof(struct frame));
        seed_end();
    }
    start_seed(1);
    seed_add(&(struct label){0, TARGET_BYTES, 0}, sizeof(struct label));
    seed_add(text, sizeof text);
    seed_add(&(struct label){1, TARGET_BYTES, sizeof packed - 1}, sizeof(struct label));
    seed_add(packed, sizeof packed - 1);
    seed_end();
}

static void echo_messages(struct link *link)
{
    size_t size;
    for (const void *message; (message = link_peek(link, &size)); link_consume(link)) {
        REQUIRE(size && size <= LINK_MESSAGE_LIMIT && (uintptr_t)message % 8 == 0);
        if (link_has_room(link)) {
            memcpy(link_compose(link, size), message, size);
            link_commit(link, size);
        }
    }
}

static void close_at_once(struct link *link)
{
    link_commit(link, LINK_MESSAGE_LIMIT + 1); // a link that has failed waits for no goodbye
    link_close(link);
}

static struct link *start(struct feed *message_flow)
{
    struct link *link = link_start(&message_flow->transport,
                                   &(struct link_options){.grace_ns = NEVER, .bulk_subflows = 1});
    REQUIRE(link);
    return link;
}

static void try_frames(struct input input, size_t step)
{
    struct feed message_flow = feed_of(input, step, false);
    struct link *link = start(&message_flow);
    while (!message_flow.is_over && !link_failure(link)) {
        link_advance(link, NULL, 0, 0);
        echo_messages(link);
    }
    close_at_once(link);
}

static void try_bulk(struct input input, size_t step)
{
    struct feed message_flow =
        feed_of((struct input){(const uint8_t *)&sound, sizeof sound}, SIZE_MAX, true);
    struct feed subflow = feed_of(input, step, false);
    struct link *link = start(&message_flow);
    void *targets[] = {malloc(TARGET_BYTES), malloc(TARGET_BYTES), malloc(PIECE_BYTES)};
    link_expect_bulk(link, targets[0], TARGET_BYTES);
    link_expect_bulk(link, targets[1], TARGET_BYTES);
    link_expect_bulk(link, targets[2], PIECE_BYTES);
    link_adopt(link, 1, &subflow.transport);
    for (int64_t until = clock_ns() + BULK_TIMEOUT_NS;
         !subflow.is_over && !link_failure(link) && clock_ns() < until;)
        link_advance(link, NULL, 0, 100 * NS_PER_US);
    REQUIRE(link_bulk_received(link) <= COUNT_OF(targets));
    close_at_once(link);
    for (size_t i = 0; i < COUNT_OF(targets); i++)
        free(targets[i]);
}

void fuzz_try(struct input input)
{
    uint8_t choice = input_byte(&input);
    size_t step = choice / 2 ? choice / 2 : SIZE_MAX;
    (choice % 2 ? try_bulk : try_frames)(input, step);
}
