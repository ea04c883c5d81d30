// The files of this installation, found from the running program in its bin folder.
#pragma once
#include <limits.h>
#include <stdbool.h>

#define OLDEST_DRIVER 12040 // the first that can describe a kernel's parameters
#define DRIVER_SONAME "libcuda.so.1"
#define NVML_SONAME "libnvidia-ml.so.1"
#define CUPTI_SHIM "libcupti.so.13"
#define DEVICE_NODE_SHIM "libculvert-devnode.so"

// A pattern for glob(): where NVIDIA's packages put CUPTI.
#define TOOLKIT_LIBRARIES "/usr/local/{cuda,cuda-*}/{lib64,extras/CUPTI/lib64}"
#define CUPTI_REMEDY                                                                               \
    "on the server, install the CUPTI of the driver's CUDA release, in /usr/local/cuda or in a "   \
    "folder of the server's LD_LIBRARY_PATH"

#define CLIENT_FOLDER "lib/culvert"
#define BUNDLED_FOLDER "lib/culvert-bundled"
#define SIM_FOLDER "lib/culvert-sim"
#define CUDA_WORKER "libexec/culvert/culvert-worker"
#define NVML_WORKER "libexec/culvert/culvert-nvml-worker"

// Makes `relative` absolute. Logs and returns false if there is no such file.
bool install_find(const char *relative, char path[PATH_MAX]);

// The same without looking for the file.
bool install_path(const char *relative, char path[PATH_MAX]);

// Takes the client libraries of any culvert out of the loader's variables, so that the programs
// that this one starts find NVIDIA's. Returns whether there were any.
bool environment_drop_client(void);
