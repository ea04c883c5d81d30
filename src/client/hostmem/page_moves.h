// Moves the program's own pages into a memory file and out again, while its threads use them.
// Their addresses, contents and protection stay as they are.
#pragma once
#include <sys/types.h>

#include "coherence/changes.h"

// The part of a memory file that stands for some pages.
struct backing {
    uint8_t *view; // culvert's own mapping of it
    ino_t inode;
    uint64_t offset;
    bool ends_file; // so whatever the program adds with mremap lies behind it
};

// Whether the kernel is known to hold on to none of the pages, as it does for RDMA.
bool pages_may_move(struct span pages);

// Unless the file `is_blank`, only what differs from the baseline is copied. After a failure the
// pages are private, and the baseline is still good.
bool pages_move_in(struct span pages, const struct backing *backing, uint8_t *baseline,
                   bool is_blank);

// A baseline gets the contents too. A child of fork() has one thread, and leaves the file alone.
void pages_move_out(struct span pages, const struct backing *backing, uint8_t *baseline,
                    bool in_child);
