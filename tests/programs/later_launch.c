// A kernel spins until a launch in another stream, which comes after several more, lets it go.
#include <cuda.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "check.h"

#define ROUNDS 2
#define LAUNCHES_BETWEEN 6

static const char PTX[] = ".version 7.0\n"
                          ".target sm_75\n"
                          ".address_size 64\n"
                          ".visible .entry await_word(.param .u64 word, .param .u32 value) {\n"
                          "  .reg .pred %p;  .reg .b32 %seen, %wanted;  .reg .b64 %a;\n"
                          "  ld.param.u64 %a, [word];\n"
                          "  ld.param.u32 %wanted, [value];\n"
                          "again:\n"
                          "  ld.volatile.u32 %seen, [%a];\n"
                          "  setp.ne.u32 %p, %seen, %wanted;\n"
                          "  @%p bra again;\n"
                          "  ret;\n"
                          "}\n"
                          ".visible .entry store_word(.param .u64 word, .param .u32 value) {\n"
                          "  .reg .b32 %r;  .reg .b64 %a;\n"
                          "  ld.param.u64 %a, [word];\n"
                          "  ld.param.u32 %r, [value];\n"
                          "  st.volatile.u32 [%a], %r;\n"
                          "  ret;\n"
                          "}\n";

static void launch(CUfunction kernel, CUstream stream, CUdeviceptr word, uint32_t value)
{
    void *arguments[] = {&word, &value};
    OK(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, NULL));
}

int main(void)
{
    CUcontext context;
    CUmodule module;
    CUfunction await;
    CUfunction store;
    CUstream waiting;
    CUstream releasing;
    CUdeviceptr flag;
    CUdeviceptr answer;
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxSetCurrent(context));
    OK(cuModuleLoadData(&module, PTX));
    OK(cuModuleGetFunction(&await, module, "await_word"));
    OK(cuModuleGetFunction(&store, module, "store_word"));
    OK(cuStreamCreate(&waiting, CU_STREAM_DEFAULT));
    OK(cuStreamCreate(&releasing, CU_STREAM_DEFAULT));
    OK(cuMemAlloc(&flag, sizeof(uint32_t)));
    OK(cuMemAlloc(&answer, sizeof(uint32_t)));
    launch(store, waiting, flag, 0);
    OK(cuStreamSynchronize(waiting));
    for (uint32_t round = 1; round <= ROUNDS; round++) {
        launch(await, waiting, flag, round);
        for (int i = 0; i < LAUNCHES_BETWEEN; i++)
            launch(store, waiting, answer, round);
        launch(store, releasing, flag, round);
        uint32_t seen;
        OK(cuMemcpyDtoH(&seen, answer, sizeof seen));
        OK(seen == round ? CUDA_SUCCESS : CUDA_ERROR_UNKNOWN);
    }
    return EXIT_SUCCESS;
}
