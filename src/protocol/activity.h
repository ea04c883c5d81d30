// What the GPU has done for a client, as the server's CUPTI records it.
#pragma once
#include "base/numbers.h"
#include "protocol/cuda_api.h"

// These must follow that form of cuda.h.
#include <cupti_activity.h>
#include <cupti_driver_cbid.h>
#include <cupti_runtime_cbid.h>
#include <cupti_version.h>

#define ACTIVITY_BYTES_LIMIT (256 * MIB) // that a worker keeps; over a million records

// Each later release of CUPTI only adds to the end of these. Pointers are null. On the wire a
// kernel's `name` is a hash, and a string follows it: the name itself the first time, or none.
union activity {
    struct {
        CUpti_ActivityKind kind;
        uint32_t details[3];
        uint64_t start;
        uint64_t end;
    };
    CUpti_ActivityKernel9 kernel;
    CUpti_ActivityMemcpy5 copy;
    CUpti_ActivityMemcpyPtoP4 peer_copy;
    CUpti_ActivityMemset4 fill;
};

// Where a kind of record keeps what all kinds have.
struct activity_layout {
    size_t size;
    size_t correlation;
    size_t stream;
    size_t reserved; // a pointer
};

#define ACTIVITY_LAYOUT(type)                                                                      \
    (struct activity_layout)                                                                       \
    {                                                                                              \
        sizeof(type), offsetof(type, correlationId), offsetof(type, streamId),                     \
            offsetof(type, reserved0)                                                              \
    }

// The size is zero for a kind that does not cross.
static inline struct activity_layout activity_layout(CUpti_ActivityKind kind)
{
    switch (kind) {
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL:
        return ACTIVITY_LAYOUT(CUpti_ActivityKernel9);
    case CUPTI_ACTIVITY_KIND_MEMCPY:
        return ACTIVITY_LAYOUT(CUpti_ActivityMemcpy5);
    case CUPTI_ACTIVITY_KIND_MEMCPY2:
        return ACTIVITY_LAYOUT(CUpti_ActivityMemcpyPtoP4);
    case CUPTI_ACTIVITY_KIND_MEMSET:
        return ACTIVITY_LAYOUT(CUpti_ActivityMemset4);
    default:
        return (struct activity_layout){0};
    }
}

static inline uint32_t *activity_correlation(union activity *record)
{
    return (uint32_t *)((char *)record + activity_layout(record->kind).correlation);
}

static inline uint32_t activity_stream(const union activity *record)
{
    return *(const uint32_t *)((const char *)record + activity_layout(record->kind).stream);
}
