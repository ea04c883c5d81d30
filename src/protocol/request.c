#include "protocol/request.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#define SCRATCH_ALIGNMENT 128 // that of a tensor map

// What all the requests of a process may hold at one time.
struct budget {
    size_t limit;
    _Atomic size_t used;
};

struct scratch_block {
    struct scratch_block *next;
    struct budget *budget;
    size_t size;
};

static struct budget for_outputs = {.limit = ALL_OUTPUTS_LIMIT};
static struct budget for_copies = {.limit = ALL_MESSAGES_LIMIT};

static struct scratch_block *block_create(struct budget *budget, size_t size)
{
    size += sizeof(struct scratch_block) + SCRATCH_ALIGNMENT;
    bool is_allowed = atomic_fetch_add(&budget->used, size) + size <= budget->limit;
    struct scratch_block *block = is_allowed ? calloc(1, size) : NULL;
    if (block)
        *block = (struct scratch_block){NULL, budget, size};
    else
        budget->used -= size;
    static atomic_flag said = ATOMIC_FLAG_INIT;
    if (!is_allowed && !atomic_flag_test_and_set(&said)) // a CUDA worker's stderr is its client's
        fprintf(stderr,
                "culvert: warn: refused a call: one client's calls may ask for %zu MiB of outputs "
                "at a time; pass smaller buffers\n",
                budget->limit / MIB);
    return block;
}

void request_init(struct request *request)
{
    message_init(&request->reply);
    request->scratch_used = 0;
    request->blocks = NULL;
    request->is_copy = false;
}

void request_reset(struct request *request)
{
    while (request->blocks) {
        struct scratch_block *block = request->blocks;
        request->blocks = block->next;
        block->budget->used -= block->size;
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
        size <= MESSAGE_LIMIT ? block_create(request->is_copy ? &for_copies : &for_outputs, size)
                              : NULL;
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
