// One thing for a stream to do. It is flat, so that queues and graphs copy it as bytes.
#pragma once
#include <stdalign.h>

#include "call.h"
#include "twins.h"

// One side of a copy or a fill: rows within slices.
struct box {
    uint8_t *start;
    size_t row_pitch;
    size_t slice_pitch;
};

struct extent {
    size_t width; // in bytes
    size_t height;
    size_t depth;
};

// All the work that a stream was given up to some moment.
struct position {
    CUstream stream; // null for no work
    uint64_t ticket;
    bool whole_context; // and all that the other streams of its context were given
};

struct work {
    // Called without the lock. What it returns becomes the context's sticky fault.
    CUresult (*run)(struct work *work, CUcontext context);
    bool runs_after_fault;
    CUgraphNodeType node_type;
    struct position follows; // besides the work before it in its stream
    union {
        struct {
            const struct twin *twin;
            CUfunction function;
            struct shape shape;
            struct variables variables;
        } kernel;
        struct {
            struct box to;
            struct box from; // with a null start for the payload
            struct extent extent;
            CUDA_MEMCPY3D description;
        } copy;
        struct {
            struct box to;
            struct extent extent;
            uint32_t pattern;
            unsigned pattern_size;
        } fill;
        struct {
            CUhostFn function;
            CUstreamCallback callback;
            CUstream stream;
            void *argument;
        } host;
        struct {
            void *address;
            uint64_t value;
            unsigned size;
            unsigned comparison;
        } word;
        struct {
            void *handle;
            uint64_t id;
        } object;
    };
    size_t payload_size;
    alignas(16) uint8_t payload[]; // a kernel's arguments, or staged pageable bytes
};

// The caller frees it, or passes it on to stream_submit.
struct work *work_new(CUresult (*run)(struct work *, CUcontext), CUgraphNodeType node_type,
                      size_t payload_size);

struct work *work_duplicate(const struct work *work);

// These three check their arguments and make work for a stream or for a graph's node.
CUresult work_for_kernel(struct work **work, CUcontext context, CUfunction function,
                         struct shape shape, void **parameters, void **extra);
CUresult work_for_copy(struct work **work, const CUDA_MEMCPY3D *copy);
CUresult work_for_fill(struct work **work, const CUDA_MEMSET_NODE_PARAMS *fill);

struct work *work_for_host_function(CUhostFn function, void *argument);
struct work *work_for_word_write(void *address, uint64_t value, unsigned size);
struct work *work_for_word_wait(void *address, uint64_t value, unsigned size, unsigned comparison);
