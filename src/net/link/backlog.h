// A queue of bytes that never move, in blocks that are used again. A record never spans two blocks.
// Positions count from the first byte that was ever added.
#pragma once
#include "net/link/format.h"

// This much is always free behind the last record.
#define BACKLOG_SPACE (sizeof(struct frame) + LINK_MESSAGE_LIMIT)

struct block;

struct backlog {
    struct block *first, *last, *spares;
    uint64_t start, end;
    uint64_t end_at_last_rest;
};

bool backlog_open(struct backlog *backlog);
void backlog_close(struct backlog *backlog);

char *backlog_space(const struct backlog *backlog);

// Appends the first `size` bytes of the space. The `unfinished` bytes after them become the start
// of the next space. False, with nothing changed, if memory ran out.
bool backlog_append(struct backlog *backlog, size_t size, size_t unfinished);

// The bytes from `position`, which is between start and end, to the end of their block.
char *backlog_at(const struct backlog *backlog, uint64_t position, size_t *size);

// Whether a message starts at `position`, or the next one will.
bool backlog_is_boundary(const struct backlog *backlog, uint64_t position);

void backlog_release(struct backlog *backlog, uint64_t position);

// Gives memory back if nothing was appended since the last call. The space loses its contents.
void backlog_rest(struct backlog *backlog);
