// A cubin of one kernel, as cuBLAS has by the hundred. It does what that of kernels.cu does.
#include <stdint.h>

extern "C" __global__ void fold_word(uint32_t *word, uint32_t value)
{
    __shared__ volatile uint32_t copies[100]; // which leaves less dynamic shared memory
    copies[threadIdx.x % 100] = value;
    if (!threadIdx.x && !blockIdx.x)
        *word = *word * 31 + copies[0];
}
