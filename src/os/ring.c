#include "os/ring.h"

// Room is given back in quarters of the ring, so that long transfers overlap and short ones leave
// the counter alone.
#define PIECES 4
#define WRITE_AHEAD_BYTES (8 * CACHE_LINE)

static uint8_t *cursor(const struct ring *ring)
{
    return ring->bytes + (ring->position & (ring->capacity - 1));
}

static size_t piece_size(const struct ring *ring)
{
    return ring->capacity / PIECES;
}

static size_t left_in_piece(const struct ring *ring)
{
    return piece_size(ring) - (ring->position & (piece_size(ring) - 1));
}

// The reader's cache holds these lines from the last lap. Taking them back early keeps that wait
// out of a later write.
static void claim_ahead(const struct ring *ring, size_t size)
{
    for (size_t at = 0; at < min_u64(size, WRITE_AHEAD_BYTES); at += CACHE_LINE)
        __asm__("prefetchw %0" ::"m"(
            ring->bytes[(ring->position + WRITE_AHEAD_BYTES - at) & (ring->capacity - 1)]));
}

bool ring_write(struct ring *ring, const void *bytes, size_t size)
{
    for (const uint8_t *from = bytes; size;) {
        size_t part = min_u64(size, left_in_piece(ring));
        uint64_t end = ring->position + part;
        if (end > ring->peer_position + ring->capacity) {
            if (!counter_await(&ring->counters->read, end - ring->capacity, ring->wait, NULL))
                return false;
            ring->peer_position = counter_read(&ring->counters->read);
        }
        memcpy(cursor(ring), from, part);
        ring->position = end;
        counter_raise(&ring->counters->written, end);
        claim_ahead(ring, part);
        from += part;
        size -= part;
    }
    return true;
}

bool ring_read(struct ring *ring, void *bytes, size_t size)
{
    for (uint8_t *to = bytes; size;) {
        size_t room = left_in_piece(ring);
        if (room == piece_size(ring))
            counter_raise(&ring->counters->read, ring->position);
        size_t part = min_u64(size, room);
        uint64_t end = ring->position + part;
        if (end > ring->peer_position) {
            if (!counter_await(&ring->counters->written, end, ring->wait, cursor(ring)))
                return false;
            ring->peer_position = counter_read(&ring->counters->written);
        }
        memcpy(to, cursor(ring), part);
        ring->position = end;
        to += part;
        size -= part;
    }
    return true;
}

bool ring_has_bytes(struct ring *ring)
{
    if (ring->peer_position <= ring->position) {
        __builtin_prefetch(cursor(ring));
        ring->peer_position = counter_read(&ring->counters->written);
    }
    return ring->peer_position > ring->position;
}

bool ring_poll(struct ring *ring, const struct wait_policy *wait)
{
    return ring->peer_position > ring->position ||
           counter_poll(&ring->counters->written, ring->position + 1, wait, cursor(ring));
}

void ring_align(struct ring *ring)
{
    ring->position = round_up(ring->position, CACHE_LINE);
}
