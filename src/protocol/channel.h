// A channel carries one thread's requests one way and their replies the other, in a shared file.
#pragma once
#include "os/ring.h"
#include "protocol/message.h"

#define CHANNEL_LIMIT 4096
#define GATEWAY_CHANNEL CHANNEL_LIMIT // for a gateway's own calls, which are never deferred
#define CHANNEL_REQUEST_BYTES (512 * KIB)
#define CHANNEL_REPLY_BYTES (128 * KIB)

struct channel_memory {
    struct ring_counters request_counters;
    struct ring_counters reply_counters;
    struct futex_counter taken; // the number of the last deferred request that the driver has taken
    // For gateways: how many requests may have started work, and how many replies may have reported
    // some as finished. Each is raised before its message is sent.
    alignas(CACHE_LINE) _Atomic uint64_t starts;
    alignas(CACHE_LINE) _Atomic uint64_t reports;
    alignas(PAGE_BYTES) uint8_t requests[CHANNEL_REQUEST_BYTES];
    uint8_t replies[CHANNEL_REPLY_BYTES];
};

struct channel_end {
    struct channel_memory *memory;
    struct ring out;
    struct ring in;
};

enum request_flag {
    REQUEST_DEFERRED = 1,   // no reply is expected
    REQUEST_PER_THREAD = 2, // the program called the _ptsz or _ptds variant
    REQUEST_ANY_THREAD = 4, // the driver keeps nothing for the caller in the channel's thread
    REQUEST_CAPTURED = 8,   // it is deferred into a capture, whose stream is the last word
};

// The arguments follow, and then `follow_count` sequences.
struct request_header {
    uint32_t size; // of the whole message
    uint16_t call;
    uint8_t flags;
    uint8_t capture_mode; // the calling thread's
    uint64_t context;     // the calling thread's current one
    uint32_t follow_count;
    uint32_t correlation; // names the program's call for a profiler; zero if none is watching
};

// The outputs follow.
struct reply_header {
    uint32_t size;
    int32_t result;
};

// A sequence names a deferred request: its channel, and its number there, counted from 1. Zero is
// none.
#define SEQUENCE_NUMBER_BITS 52

static inline uint64_t sequence_make(unsigned channel, uint64_t number)
{
    return (uint64_t)channel << SEQUENCE_NUMBER_BITS | number;
}

static inline unsigned sequence_channel(uint64_t sequence)
{
    return (unsigned)(sequence >> SEQUENCE_NUMBER_BITS);
}

static inline uint64_t sequence_number(uint64_t sequence)
{
    return sequence & (((uint64_t)1 << SEQUENCE_NUMBER_BITS) - 1);
}

enum channel_role {
    CHANNEL_ASKS,
    CHANNEL_ANSWERS
};

bool channel_open(struct channel_end *end, int file, enum channel_role role,
                  const struct wait_policy *wait);

// Sends a message that starts with a header, after filling in the header's size.
bool channel_send(struct channel_end *end, struct message *message);

// Copies the next message out of shared memory into an empty one. False if the peer went away, or
// if the message is shorter than `header_size` or beyond the limit.
bool channel_receive(struct channel_end *end, struct message *message, size_t header_size);
