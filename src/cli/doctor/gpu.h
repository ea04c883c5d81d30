// A small CUDA program for `doctor` and `bench`. It loads a driver library by name, NVIDIA's or
// culvert's, so it belongs in a child process, whose end frees what it made.
#pragma once
#include <cuda.h>
#include <stdbool.h>

#include "cli/common/child.h"

#define GPU_CALLS(X)                                                                               \
    X(cuCtxSetCurrent)                                                                             \
    X(cuDeviceGet)                                                                                 \
    X(cuDeviceGetCount)                                                                            \
    X(cuDeviceGetName)                                                                             \
    X(cuDevicePrimaryCtxRetain)                                                                    \
    X(cuDriverGetVersion)                                                                          \
    X(cuEventCreate)                                                                               \
    X(cuEventRecord)                                                                               \
    X(cuGetErrorName)                                                                              \
    X(cuInit)                                                                                      \
    X(cuLaunchKernel)                                                                              \
    X(cuMemAlloc_v2)                                                                               \
    X(cuMemFree_v2)                                                                                \
    X(cuMemHostAlloc)                                                                              \
    X(cuMemcpyDtoD_v2)                                                                             \
    X(cuMemcpyDtoH_v2)                                                                             \
    X(cuMemcpyHtoD_v2)                                                                             \
    X(cuModuleGetFunction)                                                                         \
    X(cuModuleLoadData)                                                                            \
    X(cuPointerGetAttribute)                                                                       \
    X(cuStreamCreate)                                                                              \
    X(cuStreamSynchronize)

struct gpu_facts {
    int cuda_version;
    int device_count;
    char name[128];              // of the first device
    char problem[PROBLEM_BYTES]; // the first failure; empty if there was none
};

struct gpu {
#define AS_MEMBER(name) __typeof__(name) *(name);
    GPU_CALLS(AS_MEMBER)
#undef AS_MEMBER
    struct gpu_facts *facts;
    CUstream stream;
    CUfunction kernel;
    CUdeviceptr counter;
    unsigned launches;
};

// Whether the call succeeded. If not, it is noted as the problem.
#define GPU_CALL(gpu, name, ...) gpu_check(gpu, #name, (gpu)->name(__VA_ARGS__))
bool gpu_check(struct gpu *gpu, const char *call, CUresult result);

// Notes a problem, unless there is one already. Returns false.
__attribute__((format(printf, 2, 3))) bool gpu_fail(struct gpu *gpu, const char *format, ...);

// Loads and initialises the library, and fills in the facts.
bool gpu_open(struct gpu *gpu, const char *library, struct gpu_facts *facts);

// Makes a context on the first device, and runs and checks the kernel once.
bool gpu_first_kernel(struct gpu *gpu);

// Queues a kernel that adds one to the counter.
bool gpu_launch(struct gpu *gpu);

bool gpu_wait(struct gpu *gpu);

// Reads the counter, which must equal the number of launches. They must have finished.
bool gpu_check_counter(struct gpu *gpu);
