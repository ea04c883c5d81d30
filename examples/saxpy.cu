// An ordinary CUDA program, built by plain nvcc with the static runtime. It knows nothing of
// culvert.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

extern "C" __global__ void saxpy(unsigned count, float a, const float *x, float *y)
{
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count)
        y[i] += a * x[i];
}

static void check(cudaError_t error, const char *what)
{
    if (error == cudaSuccess)
        return;
    fprintf(stderr, "cannot %s: %s\n", what, cudaGetErrorString(error));
    exit(1);
}

static const char *driver_path()
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    Dl_info found;
    return driver && dladdr(dlsym(driver, "cuInit"), &found) ? found.dli_fname : "unknown";
}

static float *upload(const float *values, unsigned count)
{
    float *copy;
    size_t size = count * sizeof *copy;
    check(cudaMalloc(&copy, size), "allocate");
    check(cudaMemcpy(copy, values, size, cudaMemcpyHostToDevice), "upload");
    return copy;
}

int main()
{
    cudaDeviceProp device;
    check(cudaGetDeviceProperties(&device, 0), "find a device");
    printf("library: %s\n", driver_path());
    printf("device:  %s, %zu GiB\n", device.name, device.totalGlobalMem >> 30);

    const unsigned count = 1 << 20;
    const unsigned block = 256;
    static float x[count], y[count];
    for (unsigned i = 0; i < count; i++) {
        x[i] = i;
        y[i] = 1;
    }
    float *device_y = upload(y, count);
    saxpy<<<count / block, block>>>(count, 2, upload(x, count), device_y);
    check(cudaGetLastError(), "launch");
    check(cudaMemcpy(y, device_y, count * sizeof(float), cudaMemcpyDeviceToHost), "download");

    unsigned right = 0;
    for (unsigned i = 0; i < count; i++)
        right += y[i] == 2 * x[i] + 1;
    printf("saxpy:   %u of %u results are right\n", right, count);
    return right != count;
}
