#include "bridge/lanes.h"

#include <stdlib.h>

#include "bridge/sentries.h"
#include "bridge/session.h"

// A lane at full speed fills this in about 80 ms, so a longer round trip slows it.
#define CREDIT_BYTES (4 * MIB)
#define OVERFLOW_LIMIT GIB // of all lanes together

// Bytes that have come while the ring was full.
struct overflow {
    struct overflow *next;
    size_t size;
    size_t delivered;
    uint8_t bytes[];
};

struct lane {
    struct lane *next;
    unsigned number;
    struct lane_end end;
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

static struct lane *numbered[CALLBACK_LANE + 1];
static struct lane *lanes;
static size_t overflow_bytes;

void lanes_add(uint64_t number, int file, enum lane_role role)
{
    static const struct patience unused; // nothing here waits on a ring
    if (!session_expect(number <= CALLBACK_LANE && !numbered[number], "a lane's number"))
        return;
    struct lane *lane = calloc(1, sizeof *lane);
    if (!lane ||
        !lane_open(&lane->end, file, role == LANE_ASKS ? LANE_ANSWERS : LANE_ASKS, &unused)) {
        free(lane);
        session_fail("a gateway cannot map a lane (check `ulimit -n` and free memory)");
        return;
    }
    lane->number = (unsigned)number;
    lane->signals = role == LANE_ASKS ? &lane->end.memory->starts : &lane->end.memory->reports;
    lane->overflow_end = &lane->overflow;
    lane->next = lanes;
    lanes = numbered[number] = lane;
    if (!sentry_add(&lane->end.in.counters->written, &lane->written))
        session_fail("a gateway cannot start a thread (check `ulimit -u`)");
}

bool lanes_look(void)
{
    bool concerns_memory = false;
    for (struct lane *lane = lanes; lane; lane = lane->next) {
        const struct ring *in = &lane->end.in;
        lane->written = beacon_read(&in->counters->written);
        if (!session_expect(lane->written - in->position <= in->capacity, "a ring's counter"))
            return false;
        lane->chosen = smaller(lane->written, lane->credited + CREDIT_BYTES);
        if (lane->chosen == in->position)
            continue;
        uint64_t signals = *lane->signals;
        concerns_memory |= signals != lane->signals_seen || lane->number == CALLBACK_LANE;
        lane->signals_seen = signals;
    }
    return concerns_memory;
}

// Returns how many fitted.
static size_t deliver(struct lane *lane, const uint8_t *bytes, size_t size)
{
    struct ring *out = &lane->end.out;
    uint64_t unread = out->position - beacon_read(&out->counters->read);
    // The reader's position may be ahead by the gap before the next message.
    size = smaller(size, unread > UINT64_MAX - CACHE_LINE
                             ? out->capacity
                             : out->capacity - smaller(unread, out->capacity));
    for (size_t done = 0, part; done < size; done += part, out->position += part) {
        size_t offset = out->position & (out->capacity - 1);
        part = smaller(size - done, out->capacity - offset);
        memcpy(out->bytes + offset, bytes + done, part);
    }
    if (size)
        beacon_raise(&out->counters->written, out->position);
    return size;
}

static bool deliver_overflow(struct lane *lane)
{
    uint64_t before = lane->end.out.position;
    for (struct overflow *oldest; (oldest = lane->overflow);) {
        oldest->delivered +=
            deliver(lane, oldest->bytes + oldest->delivered, oldest->size - oldest->delivered);
        if (oldest->delivered < oldest->size) {
            session_look_again_soon();
            break;
        }
        if (!(lane->overflow = oldest->next))
            lane->overflow_end = &lane->overflow;
        overflow_bytes -= sizeof *oldest + oldest->size;
        free(oldest);
    }
    return lane->end.out.position != before;
}

static void receive_bytes(struct lane *lane, const uint8_t *bytes, size_t size)
{
    lane->received += size;
    if (!session_expect(lane->received - lane->credit_sent <= CREDIT_BYTES, "a lane's credit"))
        return;
    size_t delivered = lane->overflow ? 0 : deliver(lane, bytes, size);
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
    *lane->overflow_end = rest;
    lane->overflow_end = &rest->next;
}

void lanes_receive(const struct parcel *parcel, size_t payload_size)
{
    struct lane *lane = parcel->number <= CALLBACK_LANE ? numbered[parcel->number] : NULL;
    if (!session_expect(lane, "an unknown lane"))
        return;
    if (parcel->kind == PARCEL_LANE_BYTES)
        receive_bytes(lane, parcel->payload, payload_size);
    else if (parcel->kind == PARCEL_TAKEN)
        beacon_raise(&lane->end.memory->taken, parcel->token);
    else if (session_expect(parcel->token >= lane->credited &&
                                parcel->token <= lane->end.in.position,
                            "a lane's credit"))
        lane->credited = parcel->token;
}

static bool send_chosen(struct lane *lane)
{
    struct ring *in = &lane->end.in;
    if (in->position >= lane->chosen)
        return false;
    while (in->position < lane->chosen) {
        size_t offset = in->position & (in->capacity - 1);
        size_t part = smaller(lane->chosen - in->position, in->capacity - offset);
        session_send((struct parcel){PARCEL_LANE_BYTES, lane->number}, in->bytes + offset, part);
        in->position += part;
    }
    beacon_raise(&in->counters->read, in->position);
    return true;
}

bool lanes_send(void)
{
    bool any = false;
    for (struct lane *lane = lanes; lane; lane = lane->next) {
        any |= send_chosen(lane);
        any |= deliver_overflow(lane);
        if (lane->end.out.position - lane->credit_sent >= CREDIT_BYTES / 8) {
            lane->credit_sent = lane->end.out.position;
            session_send((struct parcel){PARCEL_LANE_CREDIT, lane->number, lane->credit_sent}, NULL,
                         0);
        }
    }
    return any;
}

bool lanes_have_chosen(void)
{
    for (const struct lane *lane = lanes; lane; lane = lane->next)
        if (lane->chosen > lane->end.in.position)
            return true;
    return false;
}

bool lanes_send_progress(void)
{
    bool any = false;
    for (struct lane *lane = lanes; lane; lane = lane->next) {
        uint64_t taken = beacon_read(&lane->end.memory->taken);
        if (taken != lane->taken_sent)
            session_send((struct parcel){PARCEL_TAKEN, lane->number, taken}, NULL, 0);
        any |= taken != lane->taken_sent;
        lane->taken_sent = taken;
    }
    return any;
}
