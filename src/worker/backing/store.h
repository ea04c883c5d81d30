// The host memory that holds copies of the client's GPU memory. It is this process's own, so the
// kernel clears it before it can pass to another tenant, and frees it however the worker ends.
#pragma once
#include "worker/backing/gpus.h"

#define DIGEST_WORDS 4

struct digest {
    uint64_t words[DIGEST_WORDS];
};

// The copy of FRAME_BYTES.
struct frame {
    struct slab *slab;
    char *bytes;
    struct digest digest;
    bool has_digest;
};

// Between these, threads make and pin enough slabs for so many more frames. The context must live.
// Without one, the slabs are made at once, and get neither pages nor pins until they are used.
void store_begin_growth(size_t frames, uint64_t slab_bytes, CUcontext context);
void store_end_growth(void);

// Makes slabs that have their pages, which is what takes longest, but no pins. False if it made
// none.
bool store_grow_ahead(uint64_t bytes, uint64_t slab_bytes);

// Waits for those threads if need be. Null without memory.
struct frame *store_take(size_t count);
void store_give(struct frame *frames, size_t count);

// Counts the frames as the only copy of their bytes (1), or no longer (-1).
void store_need(const struct frame *frames, size_t count, int step);

bool store_is_pinned(const struct frame *frame);

// How many of the frames one copy can move. It pins them if they are not.
size_t store_run(const struct frame *frames, size_t count, CUcontext context);

// Chooses slabs that nothing needs, until the rest are within `allowed`. Give back all frames that
// lie in them, and then have them freed. To unpin needs the contexts held.
void store_choose_surplus(uint64_t allowed);
bool store_is_surplus(const struct frame *frames, size_t count);
bool store_free_one_surplus(bool may_unpin);

// The driver has unpinned what was pinned through the context.
void store_forget_context(CUcontext context);
