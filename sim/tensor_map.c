// A tensor map is a hash of its description: no kernel reads it, but libraries insist on having
// one.
#include "base/numbers.h"
#include "call.h"

#define RANK_LIMIT 5
#define ADDRESS_ALIGNMENT 16

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *sizes, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill)
{
    ENTER(NEED_CONTEXT);
    REQUIRE(map && rank - 1 < RANK_LIMIT && sizes && strides && box && steps, INVALID_VALUE);
    REQUIRE((uintptr_t)address % ADDRESS_ALIGNMENT == 0, INVALID_VALUE);
    const uint64_t choices[] = {type, rank, interleave, swizzle, promotion, fill};
    *map = (CUtensorMap){{(uintptr_t)address, hash_bytes(0, choices, sizeof choices),
                          hash_bytes(0, sizes, rank * sizeof *sizes),
                          hash_bytes(0, strides, (rank - 1) * sizeof *strides),
                          hash_bytes(0, box, rank * sizeof *box),
                          hash_bytes(0, steps, rank * sizeof *steps)}};
    return CUDA_SUCCESS;
}
