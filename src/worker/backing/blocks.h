// A *block* is device memory that keeps its addresses while its *pieces* come and go. Each piece is
// one cuMemCreate. A *view* shows a block at some addresses. All of this needs the lock.
#pragma once
#include "base/range_index.h"
#include "worker/backing/store.h"

struct piece {
    struct span span;                    // within its block
    CUmemGenericAllocationHandle memory; // zero while it is swapped out
    struct frame *copy;                  // null if the host has none
    bool was_dirty;                      // when it last left
};

enum block_sharing {
    BLOCK_PRIVATE,
    BLOCK_EXPORTED, // another process may use it at any time, so it never moves
    BLOCK_IMPORTED,
};

struct block {
    struct block *next, **link;
    CUmemAllocationProp properties;
    uint64_t size;
    uint64_t serial;
    enum block_sharing sharing;
    unsigned references; // besides those of its views
    struct view *views;
    size_t piece_count;
    struct piece pieces[];
};

struct view {
    struct span span;
    uint64_t offset; // in the block
    struct block *block;
    struct view *next;
    uint32_t readers, writers; // a bit for each device
    bool is_allocation;        // so it is the first member of one
};

extern struct block *blocks;
extern struct range_index views;

void blocks_lock(void);
void blocks_unlock(void);

static inline CUdevice block_device(const struct block *block)
{
    return block->properties.location.id;
}

static inline size_t piece_frames(const struct piece *piece)
{
    return piece->span.size / FRAME_BYTES;
}

// With one reference, and pieces that have no memory yet. Null without memory.
struct block *block_new(const CUmemAllocationProp *properties, uint64_t size, uint64_t piece_bytes,
                        enum block_sharing sharing);

// The same with memory, if the GPU has that much free.
CUresult block_create(struct block **made, const CUmemAllocationProp *properties, uint64_t size,
                      uint64_t piece_bytes);
void block_release(struct block *block);
void block_export(struct block *block);

// The caller owns the view, and has filled in its span and offset.
CUresult view_map(struct view *view, struct block *block);
void view_unmap(struct view *view);

// Gives access as the view's bits say.
CUresult view_grant(const struct view *view);

static inline struct view *view_at(uint64_t address)
{
    return (struct view *)range_index_find(&views, address);
}

// Gives a swapped-out piece new memory in all its views. Its contents are the caller's to restore.
CUresult piece_attach(struct block *block, struct piece *piece);
void piece_note_arrival(struct block *block, struct piece *piece);

// Frees the memory of a piece whose copy is up to date.
void piece_evict(struct block *block, struct piece *piece);
void piece_drop_copy(struct piece *piece);
