#include "worker/core/status.h"

#include <stdio.h>

#include "os/shared_file.h"
#include "protocol/control.h"
#include "worker/core/driver.h"

struct status *status;

static void list_errors(void)
{
    for (int code = 0; code <= CUDA_ERROR_UNKNOWN && status->error_count < ERROR_TEXT_LIMIT;
         code++) {
        const char *name;
        const char *description;
        if (driver->cuGetErrorName(code, &name) || driver->cuGetErrorString(code, &description))
            continue;
        struct error_text *text = &status->errors[status->error_count++];
        text->code = code;
        snprintf(text->name, sizeof text->name, "%s", name);
        snprintf(text->description, sizeof text->description, "%s", description);
    }
}

int status_create(void)
{
    int file = shared_file_create("culvert-status", sizeof *status);
    status = file < 0 ? NULL : shared_file_map(file, 0, sizeof *status);
    if (!status)
        return -1;
    heartbeat_start(status);
    driver->cuDriverGetVersion(&status->driver_version);
    list_errors();
    return file;
}

// Those for which cuda.h says that any further work returns the same error.
static bool sticks_to_context(CUresult result)
{
    switch (result) {
    case CUDA_ERROR_ECC_UNCORRECTABLE:
    case CUDA_ERROR_NVLINK_UNCORRECTABLE:
    case CUDA_ERROR_CONTAINED:
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_LAUNCH_TIMEOUT:
    case CUDA_ERROR_ASSERT:
    case CUDA_ERROR_HARDWARE_STACK_ERROR:
    case CUDA_ERROR_ILLEGAL_INSTRUCTION:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_INVALID_ADDRESS_SPACE:
    case CUDA_ERROR_INVALID_PC:
    case CUDA_ERROR_LAUNCH_FAILED:
    case CUDA_ERROR_TENSOR_MEMORY_LEAK:
    case CUDA_ERROR_MPS_CLIENT_TERMINATED:
    case CUDA_ERROR_EXTERNAL_DEVICE:
        return true;
    default:
        return false;
    }
}

void status_note_failure(unsigned call, CUresult result, bool deferred)
{
    if (sticks_to_context(result)) {
        status->faulted = true;
    } else if (deferred && !status->poison) {
        status->poisoned_call = call;
        status->poison = result;
    }
}
