// Rings and channels between two threads, with and without spinning.
#include "protocol/channel.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "os/shared_file.h"
#include "unit.h"

#define STREAM_BYTES (256 * KIB)
#define MESSAGE_COUNT 1500

static bool always(void)
{
    return true;
}

// With no peer check, a lost wake-up is a hang and not a pause.
static const struct wait_policy sleeping = {0};
static const struct wait_policy spinning = {.spin_ns = 20 * NS_PER_US};
static const struct wait_policy abandoned = {.peer_gone = always};

struct stream {
    struct ring writer;
    struct random dice;
    uint8_t sent[STREAM_BYTES];
};

static void *write_in_pieces(void *argument)
{
    struct stream *stream = argument;
    for (size_t at = 0, size; at < STREAM_BYTES; at += size) {
        size = min_u64(STREAM_BYTES - at, random_size(&stream->dice, 11));
        EXPECT(ring_write(&stream->writer, stream->sent + at, size));
    }
    return NULL;
}

// The ring is tiny and the two ends cut the stream differently, so each waits on the other often.
static void stream_through_ring(const struct wait_policy *wait)
{
    static struct ring_counters counters;
    static uint8_t bytes[256];
    static struct stream stream;
    static uint8_t received[STREAM_BYTES];
    struct ring reader = {&counters, bytes, sizeof bytes, .wait = wait};
    pthread_t writer;
    stream.writer = reader;
    stream.dice.state = random_word(&dice);
    random_fill(&dice, stream.sent, STREAM_BYTES);
    EXPECT(pthread_create(&writer, NULL, write_in_pieces, &stream) == 0);
    for (size_t at = 0, size; at < STREAM_BYTES; at += size) {
        size = min_u64(STREAM_BYTES - at, random_size(&dice, 11));
        EXPECT(ring_read(&reader, received + at, size));
    }
    pthread_join(writer, NULL);
    EXPECT(memcmp(received, stream.sent, STREAM_BYTES) == 0);
}

PROPERTY(a_sleeping_ring_delivers_every_byte)
{
    stream_through_ring(&sleeping);
}

PROPERTY(a_spinning_ring_delivers_every_byte)
{
    stream_through_ring(&spinning);
}

static void open_both_ends(struct channel_end ends[2], const struct wait_policy *wait)
{
    int file = shared_file_create("test-channel", sizeof(struct channel_memory));
    EXPECT(channel_open(&ends[CHANNEL_ASKS], file, CHANNEL_ASKS, wait));
    EXPECT(channel_open(&ends[CHANNEL_ANSWERS], file, CHANNEL_ANSWERS, wait));
    close(file);
}

static void start_message(struct message *message, size_t header_size)
{
    message_init(message);
    memset(message_extend(message, header_size), 0, header_size);
}

// Answers each request that waits with its body, and with a hash of all bodies so far.
static void *echo(void *end)
{
    struct message request;
    struct message reply;
    uint64_t hash = 0;
    message_init(&request);
    for (int i = 0; i < MESSAGE_COUNT; i++) {
        struct request_header header;
        size_t size;
        EXPECT(channel_receive(end, &request, sizeof header));
        struct reader reader = reader_of(&request, 0);
        take_value(&reader, &header, sizeof header);
        const void *body = take_sized_blob(&reader, &size);
        EXPECT(body && header.size == request.size && reader.at == reader.end);
        hash = hash_bytes(hash, body, size);
        if (!(header.flags & REQUEST_DEFERRED)) {
            start_message(&reply, sizeof(struct reply_header));
            put_word(&reply, hash);
            put_blob(&reply, body, size);
            EXPECT(channel_send(end, &reply));
            message_release(&reply);
        }
        message_release(&request);
    }
    return NULL;
}

static void talk_through_channel(const struct wait_policy *wait)
{
    static uint8_t bodies[2 * MIB];
    struct channel_end ends[2];
    struct message message;
    pthread_t worker;
    uint64_t hash = 0;
    random_fill(&dice, bodies, sizeof bodies);
    open_both_ends(ends, wait);
    EXPECT(pthread_create(&worker, NULL, echo, &ends[CHANNEL_ANSWERS]) == 0);
    for (int i = 1; i <= MESSAGE_COUNT; i++) {
        size_t size = i % 300 ? random_size(&dice, 14) : MIB - 1; // some are larger than the ring
        const uint8_t *body = bodies + random_below(&dice, MIB);
        bool deferred = i % 600 && i < MESSAGE_COUNT && random_below(&dice, 4);
        message_init(&message);
        put_value(&message, &(struct request_header){.flags = deferred ? REQUEST_DEFERRED : 0},
                  sizeof(struct request_header));
        put_blob(&message, body, size);
        EXPECT(channel_send(&ends[CHANNEL_ASKS], &message));
        message_release(&message);
        hash = hash_bytes(hash, body, size);
        if (deferred)
            continue;
        EXPECT(channel_receive(&ends[CHANNEL_ASKS], &message, sizeof(struct reply_header)));
        struct reader reader = reader_of(&message, sizeof(struct reply_header));
        EXPECT(take_word(&reader) == hash);
        const void *echoed = take_blob(&reader, size);
        EXPECT(echoed && memcmp(echoed, body, size) == 0);
        message_release(&message);
    }
    pthread_join(worker, NULL);
}

PROPERTY(a_sleeping_channel_keeps_messages_whole_and_in_order)
{
    talk_through_channel(&sleeping);
}

PROPERTY(a_spinning_channel_keeps_messages_whole_and_in_order)
{
    talk_through_channel(&spinning);
}

TEST(a_channel_gives_up_on_a_peer_that_is_gone)
{
    struct channel_end ends[2];
    struct message message;
    open_both_ends(ends, &abandoned);
    message_init(&message);
    EXPECT(!channel_receive(&ends[CHANNEL_ASKS], &message, sizeof(struct reply_header)));
    start_message(&message, 2 * CHANNEL_REQUEST_BYTES);
    EXPECT(!channel_send(&ends[CHANNEL_ASKS], &message));
    message_release(&message);
}

TEST(a_channel_refuses_impossible_lengths)
{
    static const uint32_t sizes[] = {0, 8, sizeof(struct request_header) + 1, MESSAGE_LIMIT + 8};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct channel_end ends[2];
        struct message message;
        open_both_ends(ends, &sleeping);
        message_init(&message);
        memcpy(ends[CHANNEL_ASKS].memory->requests, &sizes[i], sizeof sizes[i]);
        counter_raise(&ends[CHANNEL_ASKS].memory->request_counters.written, UINT64_MAX);
        EXPECT(!channel_receive(&ends[CHANNEL_ANSWERS], &message, sizeof(struct request_header)));
    }
}

PROPERTY(corrupt_counters_keep_a_ring_within_its_bytes)
{
    static struct ring_counters counters;
    static uint8_t buffer[4 * PAGE_BYTES];
    uint8_t *pages = mmap(NULL, 3 * PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(mprotect(pages + PAGE_BYTES, PAGE_BYTES, PROT_READ | PROT_WRITE) == 0);
    for (int round = 0; round < 1000; round++) {
        struct ring ring = {&counters, pages + PAGE_BYTES, PAGE_BYTES, random_word(&dice) >> 2,
                            .wait = &abandoned};
        uint64_t start = ring.position;
        size_t size = random_size(&dice, 14);
        // Far more than was ever written or read.
        counters.written.value = counters.read.value = 1ULL << 62 | random_word(&dice) >> 1;
        EXPECT(round % 2 ? ring_write(&ring, buffer, size) : ring_read(&ring, buffer, size));
        EXPECT(ring.position == start + size);
    }
}

TEST(a_channel_needs_a_file_that_cannot_shrink_under_it)
{
    struct channel_end end;
    int unsealed = memfd_create("unsealed", 0);
    int small = shared_file_create("small", PAGE_BYTES);
    EXPECT(ftruncate(unsealed, sizeof(struct channel_memory)) == 0);
    EXPECT(!channel_open(&end, unsealed, CHANNEL_ANSWERS, &sleeping));
    EXPECT(!channel_open(&end, small, CHANNEL_ANSWERS, &sleeping));
    EXPECT(ftruncate(small, 0) != 0);
    EXPECT(shared_file_map(small, 0, PAGE_BYTES));
    EXPECT(!shared_file_map(small, PAGE_BYTES, -PAGE_BYTES));
}

TEST(a_claimed_length_takes_no_memory_before_its_bytes_come)
{
    const uint32_t size = MESSAGE_LIMIT;
    struct channel_end ends[2];
    struct message message;
    open_both_ends(ends, &abandoned);
    message_init(&message);
    EXPECT(ring_write(&ends[CHANNEL_ASKS].out, &size, sizeof size));
    EXPECT(!channel_receive(&ends[CHANNEL_ANSWERS], &message, sizeof(struct request_header)));
    EXPECT(message.capacity < MIB);
    message_release(&message);
}
