// Mipmapped arrays only take memory: nothing can read or write them.
#include "context.h"
#include "device.h"
#include "ledger.h"

#define CHANNEL_BYTES 4
#define EXTENT_LIMIT 65536

struct CUmipmappedArray_st {
    struct object object;
    int physical;
    uint64_t size;
};

static void finish(void *object)
{
    CUmipmappedArray array = object;
    ledger_refund(array->physical, array->size);
}

static struct object_kind array_kind = {.size = sizeof(struct CUmipmappedArray_st),
                                        .finish = finish};

CUresult cuMipmappedArrayCreate(CUmipmappedArray *made, const CUDA_ARRAY3D_DESCRIPTOR *shape,
                                unsigned levels)
{
    ENTER(NEED_GOOD_CONTEXT);
    REQUIRE(made && shape && shape->Width && shape->NumChannels - 1 < 4, INVALID_VALUE);
    REQUIRE(shape->Width <= EXTENT_LIMIT && shape->Height <= EXTENT_LIMIT, INVALID_VALUE);
    REQUIRE(shape->Format == CU_AD_FORMAT_FLOAT && !shape->Depth && !shape->Flags, NOT_SUPPORTED);
    uint64_t size = 0;
    for (unsigned level = 0; level < max_u64(levels, 1) && shape->Width >> level; level++)
        size += (shape->Width >> level) * max_u64(shape->Height >> level, 1) * shape->NumChannels *
                CHANNEL_BYTES;
    int physical = device_physical(call.context->device);
    REQUIRE(ledger_charge(physical, size), OUT_OF_MEMORY);
    *made = object_new(&array_kind, call.context);
    (*made)->physical = physical;
    (*made)->size = size;
    return CUDA_SUCCESS;
}

CUresult cuMipmappedArrayDestroy(CUmipmappedArray array)
{
    ENTER(NEED_GOOD_CONTEXT);
    REQUIRE(object_is(array, &array_kind), INVALID_HANDLE);
    object_drop(array);
    return CUDA_SUCCESS;
}
