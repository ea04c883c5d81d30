#include "net/link/backlog.h"

#include <sys/mman.h>

// A block takes records until it holds this much. Only the pages that were touched cost memory.
#define FULL_BYTES (512 * KIB)
#define BLOCK_BYTES (FULL_BYTES + BACKLOG_SPACE + PAGE_BYTES)

struct block {
    struct block *next;
    uint64_t start;
    size_t used;
    char bytes[];
};

static struct block *take_block(struct backlog *backlog, uint64_t start)
{
    struct block *block = backlog->spares;
    if (block) {
        backlog->spares = block->next;
    } else {
        block = mmap(NULL, BLOCK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (block == MAP_FAILED)
            return NULL;
        madvise(block, BLOCK_BYTES, MADV_NOHUGEPAGE);
    }
    *block = (struct block){.start = start};
    return block;
}

static void unmap_blocks(struct block **list)
{
    while (*list) {
        struct block *block = *list;
        *list = block->next;
        munmap(block, BLOCK_BYTES);
    }
}

bool backlog_open(struct backlog *backlog)
{
    *backlog = (struct backlog){0};
    backlog->first = backlog->last = take_block(backlog, 0);
    return backlog->first;
}

void backlog_close(struct backlog *backlog)
{
    unmap_blocks(&backlog->first);
    unmap_blocks(&backlog->spares);
}

char *backlog_space(const struct backlog *backlog)
{
    return backlog->last->bytes + backlog->last->used;
}

bool backlog_append(struct backlog *backlog, size_t size, size_t unfinished)
{
    struct block *last = backlog->last;
    if (last->used + size >= FULL_BYTES) {
        struct block *next = take_block(backlog, backlog->end + size);
        if (!next)
            return false;
        memcpy(next->bytes, last->bytes + last->used + size, unfinished);
        backlog->last = last->next = next;
    }
    last->used += size;
    backlog->end += size;
    return true;
}

static struct block *block_of(const struct backlog *backlog, uint64_t position)
{
    struct block *block = position >= backlog->last->start ? backlog->last : backlog->first;
    while (block->next && position >= block->next->start)
        block = block->next;
    return block;
}

char *backlog_at(const struct backlog *backlog, uint64_t position, size_t *size)
{
    struct block *block = block_of(backlog, position);
    *size = block->start + block->used - position;
    return block->bytes + (position - block->start);
}

bool backlog_is_boundary(const struct backlog *backlog, uint64_t position)
{
    if (position < backlog->start || position > backlog->end)
        return false;
    const struct block *block = block_of(backlog, position);
    size_t at = 0;
    while (block->start + at < position)
        at += message_span(((const struct frame *)(block->bytes + at))->detail);
    return block->start + at == position;
}

void backlog_release(struct backlog *backlog, uint64_t position)
{
    backlog->start = max_u64(backlog->start, position);
    while (backlog->first->next && backlog->first->next->start <= position) {
        struct block *block = backlog->first;
        backlog->first = block->next;
        block->next = backlog->spares;
        backlog->spares = block;
    }
}

void backlog_rest(struct backlog *backlog)
{
    if (backlog->end != backlog->end_at_last_rest) {
        backlog->end_at_last_rest = backlog->end;
        return;
    }
    struct block *last = backlog->last;
    if (backlog->start == backlog->end && (last->used || backlog->spares)) {
        madvise((char *)last + PAGE_BYTES, BLOCK_BYTES - PAGE_BYTES, MADV_DONTNEED);
        *last = (struct block){.start = backlog->end};
    }
    unmap_blocks(&backlog->spares);
}
