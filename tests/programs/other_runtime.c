// A program for the runtimes of other releases. The toolkit's nvcc emits calls that older ones
// lack, so this registers its kernel by hand, as their nvcc would. Prints the runtime's version.
#include <cuda_runtime_api.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define FATBIN_WRAPPER_MAGIC 0x466243b1
#define COUNT 100000

void **__cudaRegisterFatBinary(void *wrapper);
void __cudaRegisterFatBinaryEnd(void **binary);
void __cudaRegisterFunction(void **binary, const void *host_function, const char *device_function,
                            const char *name, int thread_limit, void *thread, void *block,
                            void *block_size, void *grid_size, void *warp_size);

extern const char kernels_fatbin[];
__asm__(".pushsection .rodata\n"
        ".balign 8\n"
        "kernels_fatbin: .incbin \"" FATBIN_PATH "\"\n"
        ".popsection");

static const char kernel_key; // the runtime knows a kernel by an address in the host's code

static void check(cudaError_t error, const char *what)
{
    if (error == cudaSuccess)
        return;
    fprintf(stderr, "cannot %s: %s\n", what, cudaGetErrorName(error));
    exit(1);
}

static void register_kernel(void)
{
    static struct {
        int magic;
        int version;
        const void *fatbin;
        void *unused;
    } wrapper = {FATBIN_WRAPPER_MAGIC, 1, kernels_fatbin, NULL};
    void **binary = __cudaRegisterFatBinary(&wrapper);
    __cudaRegisterFunction(binary, &kernel_key, "add_to_each", "add_to_each", -1, NULL, NULL, NULL,
                           NULL, NULL);
    __cudaRegisterFatBinaryEnd(binary);
}

static uint32_t count_wrong_results(void)
{
    static uint32_t pageable[COUNT];
    uint32_t *device;
    uint32_t *pinned;
    uint32_t count = COUNT;
    uint32_t amount = 7;
    void *arguments[] = {&device, &count, &amount};
    cudaStream_t stream;
    for (uint32_t i = 0; i < COUNT; i++)
        pageable[i] = 3 * i;
    check(cudaMalloc((void **)&device, sizeof pageable), "allocate");
    check(cudaMallocHost((void **)&pinned, sizeof pageable), "pin");
    check(cudaStreamCreate(&stream), "create a stream");
    check(cudaMemcpy(device, pageable, sizeof pageable, cudaMemcpyHostToDevice), "upload");
    for (int i = 0; i < 2; i++)
        check(cudaLaunchKernel(&kernel_key, (dim3){COUNT / 100, 1, 1}, (dim3){100, 1, 1}, arguments,
                               0, stream),
              "launch");
    check(cudaMemcpyAsync(pinned, device, sizeof pageable, cudaMemcpyDeviceToHost, stream),
          "download");
    check(cudaStreamSynchronize(stream), "wait");
    uint32_t wrong = 0;
    for (uint32_t i = 0; i < COUNT; i++)
        wrong += pinned[i] != 3 * i + 2 * amount;
    return wrong;
}

int main(void)
{
    int version;
    register_kernel();
    uint32_t wrong = count_wrong_results();
    check(cudaDeviceReset(), "reset");
    wrong += count_wrong_results();
    check(cudaRuntimeGetVersion(&version), "get the version");
    printf("runtime %d, %u wrong\n", version, wrong);
    return wrong != 0;
}
