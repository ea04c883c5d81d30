// A library that uses the driver before dlopen has even returned.
#include <cuda.h>

__attribute__((visibility("default"))) CUdeviceptr allocated_by_constructor;

__attribute__((constructor)) static void allocate(void)
{
    cuMemAlloc(&allocated_by_constructor, 1 << 20);
}

__attribute__((destructor)) static void release(void)
{
    cuMemFree(allocated_by_constructor);
}
