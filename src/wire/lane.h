// A lane carries one thread's requests one way and their replies the other, in a shared file.
#pragma once
#include "wire/message.h"
#include "wire/ring.h"

#define LANE_LIMIT 4096
#define LANE_REQUEST_BYTES (512 * KIB)
#define LANE_REPLY_BYTES (128 * KIB)

struct lane_memory {
    struct ring_counters request_counters;
    struct ring_counters reply_counters;
    struct beacon taken; // the number of the last deferred request that the driver has taken
    // For gateways: how many requests may have started work, and how many replies may have reported
    // some as finished. Each is raised before its message is sent.
    alignas(CACHE_LINE) _Atomic uint64_t starts;
    alignas(CACHE_LINE) _Atomic uint64_t reports;
    alignas(PAGE_BYTES) uint8_t requests[LANE_REQUEST_BYTES];
    uint8_t replies[LANE_REPLY_BYTES];
};

struct lane_end {
    struct lane_memory *memory;
    struct ring out;
    struct ring in;
};

enum request_flag {
    REQUEST_DEFERRED = 1,   // no reply is expected
    REQUEST_PER_THREAD = 2, // the program called the _ptsz or _ptds variant
    REQUEST_ANY_THREAD = 4, // the driver keeps nothing for the caller in the lane's thread
};

// The arguments follow, and then `follow_count` marks.
struct request_header {
    uint32_t size; // of the whole message
    uint16_t call;
    uint8_t flags;
    uint8_t capture_mode; // the calling thread's
    uint64_t context;     // the calling thread's current one
    uint64_t follow_count;
};

// The outputs follow.
struct reply_header {
    uint32_t size;
    int32_t result;
};

// A mark names a deferred request: its lane, and its number there, counted from 1. Zero is none.
#define MARK_NUMBER_BITS 52

static inline uint64_t mark_make(unsigned lane, uint64_t number)
{
    return (uint64_t)lane << MARK_NUMBER_BITS | number;
}

static inline unsigned mark_lane(uint64_t mark)
{
    return (unsigned)(mark >> MARK_NUMBER_BITS);
}

static inline uint64_t mark_number(uint64_t mark)
{
    return mark & (((uint64_t)1 << MARK_NUMBER_BITS) - 1);
}

enum lane_role {
    LANE_ASKS,
    LANE_ANSWERS
};

bool lane_open(struct lane_end *end, int file, enum lane_role role,
               const struct patience *patience);

// Sends a message that starts with a header, after filling in the header's size.
bool lane_send(struct lane_end *end, struct message *message);

// Copies the next message out of shared memory into an empty one. False if the peer went away, or
// if the message is shorter than `header_size` or beyond the limit.
bool lane_receive(struct lane_end *end, struct message *message, size_t header_size);
