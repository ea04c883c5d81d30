// steps COUNT: a language model's loop, with an input pipeline that polls its events.
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

#include "check.h"

#define BATCH_BYTES (1 << 20)

int main(int argc, char **argv)
{
    CUcontext context;
    CUdeviceptr token;
    CUdeviceptr inputs;
    CUevent fed;
    CUstream blocking;
    unsigned *answer;
    void *batch;
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxSetCurrent(context));
    OK(cuMemAlloc(&token, sizeof *answer));
    OK(cuMemAlloc(&inputs, BATCH_BYTES));
    OK(cuMemAllocHost((void **)&answer, sizeof *answer));
    OK(cuMemAllocHost(&batch, BATCH_BYTES));
    OK(cuStreamCreate(&blocking, 0));
    OK(cuMemsetD8Async(inputs, 0, 1, blocking));
    OK(cuEventCreate(&fed, CU_EVENT_DISABLE_TIMING));
    for (unsigned step = 1; argc > 1 && step <= strtoul(argv[1], NULL, 10); step++) {
        OK(cuMemcpyHtoDAsync(token, &step, sizeof step, NULL));
        OK(cuStreamSynchronize(NULL));
        OK(cuMemcpyHtoDAsync(inputs, batch, BATCH_BYTES, NULL));
        OK(cuEventRecord(fed, NULL));
        cuEventQuery(fed);
        OK(cuMemcpyDtoHAsync(answer, token, sizeof *answer, NULL));
        OK(cuStreamSynchronize(NULL));
        OK(cuEventQuery(fed));
        OK(*answer == step ? CUDA_SUCCESS : CUDA_ERROR_UNKNOWN);
    }
    return EXIT_SUCCESS;
}
