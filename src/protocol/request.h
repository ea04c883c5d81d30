// A call as a worker sees it: arguments to read, room for outputs, and a reply to build.
#pragma once
#include "protocol/message.h"

#define REQUEST_LOCAL_SCRATCH (72 * KIB)
// For all the requests of a process. A few bytes ask for an output, which the reply then copies.
#define ALL_OUTPUTS_LIMIT (256 * MIB)

struct request {
    struct reader in;
    struct message reply;
    size_t scratch_used;
    struct scratch_block *blocks;
    bool is_copy; // its output is as large as the memory that it reads, so it may pass that limit
    alignas(128) uint8_t scratch[REQUEST_LOCAL_SCRATCH];
};

void request_init(struct request *request);

// Frees the scratch memory and empties the reply, ready for the next call.
void request_reset(struct request *request);

// Zeroed memory that lasts until the reset, aligned for any of the driver's types. If there is
// none, the request fails and this returns NULL.
void *request_scratch(struct request *request, size_t size);

// Reads a room of exactly this size and returns scratch memory for it, or NULL if it is absent.
void *take_room(struct request *request, size_t size);

// Reads a blob into scratch memory, for a type that needs more than 8-byte alignment.
void *take_aligned_blob(struct request *request, size_t size);

// Whether all of the arguments, and nothing more, were read without a failure.
static inline bool request_is_whole(struct request *request)
{
    request->in.failed |= request->in.at != request->in.end;
    return !request->in.failed;
}
