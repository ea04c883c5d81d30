// What both ends of the codecs agree on.
#pragma once

enum handle_kind {
    HANDLE_DEVICE,
    HANDLE_GPU_INSTANCE,
    HANDLE_COMPUTE_INSTANCE,
    HANDLE_EVENT_SET
};

// A versioned struct starts with its size in 24 bits, below its version number.
#define VERSIONED_SIZE(word) ((word)&0xffffffU)
#define VERSIONED_NUMBER(word) ((word) >> 24)
#define VERSIONED_LIMIT 65536U // several times the largest in nvml.h

// Far more instances or placements than a GPU can be divided into.
#define WHOLE_LIST_LIMIT 1024U
