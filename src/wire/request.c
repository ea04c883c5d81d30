#include "wire/request.h"

#include <stdlib.h>

#define SCRATCH_ALIGNMENT 128 // that of a tensor map

struct scratch_block {
    struct scratch_block *next;
};

void request_init(struct request *request)
{
    message_init(&request->reply);
    request->scratch_used = 0;
    request->blocks = NULL;
}

void request_reset(struct request *request)
{
    while (request->blocks) {
        struct scratch_block *block = request->blocks;
        request->blocks = block->next;
        free(block);
    }
    request->scratch_used = 0;
    message_release(&request->reply);
}

void *request_scratch(struct request *request, size_t size)
{
    if (size < sizeof request->scratch - request->scratch_used) {
        void *memory = request->scratch + request->scratch_used;
        request->scratch_used += round_up(size, SCRATCH_ALIGNMENT);
        return memset(memory, 0, size);
    }
    struct scratch_block *block =
        size <= MESSAGE_LIMIT ? calloc(1, sizeof *block + SCRATCH_ALIGNMENT + size) : NULL;
    if (!block) {
        request->in.failed = true;
        return NULL;
    }
    block->next = request->blocks;
    request->blocks = block;
    return (void *)round_up((uintptr_t)(block + 1), SCRATCH_ALIGNMENT);
}

void *take_room(struct request *request, size_t size)
{
    uint64_t length = take_word(&request->in);
    if (length == BLOB_ABSENT)
        return NULL;
    request->in.failed |= length != size;
    return request->in.failed ? NULL : request_scratch(request, size);
}

void *take_aligned_blob(struct request *request, size_t size)
{
    const void *bytes = take_blob(&request->in, size);
    void *copy = bytes ? request_scratch(request, size) : NULL;
    return copy ? memcpy(copy, bytes, size) : NULL;
}
