#include "net/gateway/common/channels.h"

#include <stdlib.h>

#include "net/gateway/common/session.h"
#include "os/futex_fd.h"

// A channel at full speed fills this in about 80 ms, so a longer round trip slows it.
#define CREDIT_BYTES (4 * MIB)
#define OVERFLOW_LIMIT GIB // of all channels together

// Bytes that have come while the ring was full.
struct overflow {
    struct overflow *next;
    size_t size;
    size_t delivered;
    uint8_t bytes[];
};

struct channel {
    struct channel *next;
    unsigned number;
    struct channel_end end;
    const _Atomic uint64_t *signals; // the local peer's count of messages that concern host memory
    uint64_t signals_seen;
    uint64_t taken_sent;

    uint64_t written;  // into `end.in`, at the last look
    uint64_t chosen;   // how much of that the credit covers
    uint64_t credited; // how much the other gateway has delivered

    uint64_t received; // for `end.out`
    uint64_t credit_sent;
    struct overflow *overflow;
    struct overflow **overflow_end;
};

static struct channel *numbered[CALLBACK_CHANNEL + 1];
static struct channel *channels;
static size_t overflow_bytes;
static bool holds_calls;

void channels_add(uint64_t number, int file, enum channel_role role)
{
    static const struct wait_policy unused; // nothing here waits on a ring
    if (!session_expect(number <= CALLBACK_CHANNEL && !numbered[number], "a channel's number"))
        return;
    struct channel *channel = calloc(1, sizeof *channel);
    if (!channel || !channel_open(&channel->end, file,
                                  role == CHANNEL_ASKS ? CHANNEL_ANSWERS : CHANNEL_ASKS, &unused)) {
        free(channel);
        session_fail("a gateway cannot map a channel (check `ulimit -n` and free memory)");
        return;
    }
    channel->number = (unsigned)number;
    channel->signals =
        role == CHANNEL_ASKS ? &channel->end.memory->starts : &channel->end.memory->reports;
    channel->overflow_end = &channel->overflow;
    channel->next = channels;
    channels = numbered[number] = channel;
    if (!futex_watch_start(&channel->end.in.counters->written, &channel->written, 0))
        session_fail("a gateway cannot start a thread (check `ulimit -u`)");
}

bool channels_look(void)
{
    bool concerns_memory = false;
    for (struct channel *channel = channels; channel; channel = channel->next) {
        const struct ring *in = &channel->end.in;
        channel->written = counter_read(&in->counters->written);
        if (!session_expect(channel->written - in->position <= in->capacity, "a ring's counter"))
            return false;
        channel->chosen = min_u64(channel->written, channel->credited + CREDIT_BYTES);
        if (channel->chosen == in->position)
            continue;
        uint64_t signals = *channel->signals;
        concerns_memory |= signals != channel->signals_seen || channel->number == CALLBACK_CHANNEL;
        channel->signals_seen = signals;
    }
    return concerns_memory;
}

void channels_hold_calls(bool holds)
{
    holds_calls = holds;
}

// Returns how many fitted.
static size_t deliver(struct channel *channel, const uint8_t *bytes, size_t size)
{
    if (holds_calls && channel->number != CALLBACK_CHANNEL)
        return 0;
    struct ring *out = &channel->end.out;
    uint64_t unread = out->position - counter_read(&out->counters->read);
    // The reader's position may be ahead by the gap before the next message.
    size = min_u64(size, unread > UINT64_MAX - CACHE_LINE
                             ? out->capacity
                             : out->capacity - min_u64(unread, out->capacity));
    for (size_t done = 0, part; done < size; done += part, out->position += part) {
        size_t offset = out->position & (out->capacity - 1);
        part = min_u64(size - done, out->capacity - offset);
        memcpy(out->bytes + offset, bytes + done, part);
    }
    if (size)
        counter_raise(&out->counters->written, out->position);
    return size;
}

static bool deliver_overflow(struct channel *channel)
{
    uint64_t before = channel->end.out.position;
    for (struct overflow *oldest; (oldest = channel->overflow);) {
        oldest->delivered +=
            deliver(channel, oldest->bytes + oldest->delivered, oldest->size - oldest->delivered);
        if (oldest->delivered < oldest->size) {
            session_look_again_soon();
            break;
        }
        if (!(channel->overflow = oldest->next))
            channel->overflow_end = &channel->overflow;
        overflow_bytes -= sizeof *oldest + oldest->size;
        free(oldest);
    }
    return channel->end.out.position != before;
}

static void receive_bytes(struct channel *channel, const uint8_t *bytes, size_t size)
{
    channel->received += size;
    if (!session_expect(channel->received - channel->credit_sent <= CREDIT_BYTES,
                        "a channel's credit"))
        return;
    size_t delivered = channel->overflow ? 0 : deliver(channel, bytes, size);
    if (delivered == size)
        return;
    overflow_bytes += sizeof(struct overflow) + size - delivered;
    struct overflow *rest =
        overflow_bytes <= OVERFLOW_LIMIT ? malloc(sizeof *rest + size - delivered) : NULL;
    if (!rest) {
        session_fail("over %zu MiB of calls were waiting for blocked threads",
                     OVERFLOW_LIMIT / MIB);
        return;
    }
    *rest = (struct overflow){.size = size - delivered};
    memcpy(rest->bytes, bytes + delivered, rest->size);
    *channel->overflow_end = rest;
    channel->overflow_end = &rest->next;
}

void channels_receive(const struct packet *packet, size_t payload_size)
{
    struct channel *channel = packet->number <= CALLBACK_CHANNEL ? numbered[packet->number] : NULL;
    if (!session_expect(channel, "an unknown channel"))
        return;
    if (packet->kind == PACKET_CHANNEL_BYTES)
        receive_bytes(channel, packet->payload, payload_size);
    else if (packet->kind == PACKET_TAKEN)
        counter_raise(&channel->end.memory->taken, packet->argument);
    else if (session_expect(packet->argument >= channel->credited &&
                                packet->argument <= channel->end.in.position,
                            "a channel's credit"))
        channel->credited = packet->argument;
}

static bool send_chosen(struct channel *channel)
{
    struct ring *in = &channel->end.in;
    if (in->position >= channel->chosen)
        return false;
    while (in->position < channel->chosen) {
        size_t offset = in->position & (in->capacity - 1);
        size_t part = min_u64(channel->chosen - in->position, in->capacity - offset);
        session_send((struct packet){PACKET_CHANNEL_BYTES, channel->number}, in->bytes + offset,
                     part);
        in->position += part;
    }
    counter_raise(&in->counters->read, in->position);
    return true;
}

bool channels_send(void)
{
    bool any = false;
    for (struct channel *channel = channels; channel; channel = channel->next) {
        any |= send_chosen(channel);
        any |= deliver_overflow(channel);
        if (channel->end.out.position - channel->credit_sent >= CREDIT_BYTES / 8) {
            channel->credit_sent = channel->end.out.position;
            session_send(
                (struct packet){PACKET_CHANNEL_CREDIT, channel->number, channel->credit_sent}, NULL,
                0);
        }
    }
    return any;
}

bool channels_have_chosen(void)
{
    for (const struct channel *channel = channels; channel; channel = channel->next)
        if (channel->chosen > channel->end.in.position)
            return true;
    return false;
}

bool channels_send_progress(void)
{
    bool any = false;
    for (struct channel *channel = channels; channel; channel = channel->next) {
        uint64_t taken = counter_read(&channel->end.memory->taken);
        if (taken != channel->taken_sent)
            session_send((struct packet){PACKET_TAKEN, channel->number, taken}, NULL, 0);
        any |= taken != channel->taken_sent;
        channel->taken_sent = taken;
    }
    return any;
}
