// Downloads that only their fences report. The cases cannot show those, since their __managed__
// variables make every query a round trip.
#include <cuda.h>

#include "base/numbers.h"
#include "check.h"

#define PARTS 100
#define PART_WORDS (256 * KIB)
#define PART_BYTES (PART_WORDS * sizeof(uint32_t))

static void expect_end_of_part(const uint32_t *words, uint32_t part)
{
    OK(words[(part + 1) * PART_WORDS - 1] != part + 1);
}

int main(void)
{
    CUcontext context;
    CUdeviceptr device;
    CUevent events[PARTS];
    uint32_t *pinned;
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxSetCurrent(context));
    OK(cuMemAlloc(&device, PARTS * PART_BYTES));
    OK(cuMemAllocHost((void **)&pinned, PARTS * PART_BYTES));
    for (uint32_t part = 0; part < PARTS; part++) {
        OK(cuMemsetD32(device + part * PART_BYTES, part + 1, PART_WORDS));
        OK(cuEventCreate(&events[part], CU_EVENT_DISABLE_TIMING));
    }
    for (uint32_t part = 0; part < PARTS; part++) {
        OK(cuMemcpyDtoHAsync(pinned + part * PART_WORDS, device + part * PART_BYTES, PART_BYTES,
                             NULL));
        OK(cuEventRecord(events[part], NULL));
    }
    for (uint32_t part = 0; part < PARTS; part++) {
        CUresult result;
        while ((result = cuEventQuery(events[part])) == CUDA_ERROR_NOT_READY)
            continue;
        OK(result);
        expect_end_of_part(pinned, part);
    }

    uint32_t *pageable = calloc(PARTS, PART_BYTES);
    OK(cuMemcpyDtoH(pageable, device, PARTS * PART_BYTES));
    for (uint32_t part = 0; part < PARTS; part++)
        expect_end_of_part(pageable, part);
    free(pageable);
    return EXIT_SUCCESS;
}
