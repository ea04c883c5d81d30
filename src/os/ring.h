// A byte stream through shared memory, from one thread to one other.
#pragma once
#include "os/futex_counter.h"

struct ring_counters {
    struct futex_counter written; // raised by the writer after the bytes are in place
    struct futex_counter read;    // raised by the reader after it has copied them out
};

// One end's private view. Positions are masked before use, so a peer that corrupts the counters
// can garble the stream but never cause an access outside the ring.
struct ring {
    struct ring_counters *counters;
    uint8_t *bytes;
    size_t capacity; // a power of two
    uint64_t position;
    uint64_t peer_position; // as last seen
    const struct wait_policy *wait;
};

// Both take any size, in pieces if need be, and return false if the peer went away.
bool ring_write(struct ring *ring, const void *bytes, size_t size);
bool ring_read(struct ring *ring, void *bytes, size_t size);

// For the reader; it does not wait.
bool ring_has_bytes(struct ring *ring);

// For the reader: polls for bytes as `patience` says, and never sleeps.
bool ring_poll(struct ring *ring, const struct wait_policy *wait);

// Skips to the next cache line, at the same points on both ends. It keeps a short message in one
// line, and keeps the writer off the line that is being read.
void ring_align(struct ring *ring);
