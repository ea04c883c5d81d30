// Kernel arguments, launch attributes and callbacks.
#include "caller/cases.h"
#include "caller/makers.h"

#define PACKED_BYTES_LIMIT 6000
#define UNUSED_ATTRIBUTE 15

static bool is_packed(void)
{
    return trial.round % 3 == 1;
}

void **make_listed(CUfunction function)
{
    if (is_packed())
        return NULL;
    void **listed = new_buffer("listed", parameter_count(function) * sizeof *listed);
    for (size_t i = 0; i < parameter_count(function); i++)
        listed[i] = new_buffer("argument", parameter_size(i));
    return listed;
}

// Beside listed arguments, it is null or empty. Its two entries may come in either order.
void **make_packed(void)
{
    void **extra = new_buffer("extra", 5 * sizeof *extra);
    extra[0] = extra[4] = CU_LAUNCH_PARAM_END;
    if (!is_packed())
        return trial.round % 3 ? extra : NULL;
    size_t *size = NEW(size_t);
    *size = 1 + seed_below(trial.round % 2 ? 100 : PACKED_BYTES_LIMIT);
    size_t first = 2 * seed_below(2);
    extra[first] = CU_LAUNCH_PARAM_BUFFER_POINTER;
    extra[first + 1] = new_buffer("packed", *size);
    extra[2 - first] = CU_LAUNCH_PARAM_BUFFER_SIZE;
    extra[3 - first] = size;
    return extra;
}

// The first round has every attribute, the second none, and each later one a few.
CUlaunchConfig *make_launch_config(void)
{
    CUlaunchConfig *config = NEW(CUlaunchConfig);
    config->gridDimX = seed_extent();
    config->gridDimY = seed_extent();
    config->gridDimZ = seed_extent();
    config->hStream = seed_stream();
    config->numAttrs = trial.round == 1 ? 0 : trial.round ? 2 : CU_LAUNCH_ATTRIBUTE_MAX;
    if (config->numAttrs) // else the pointer is garbage, as a program's may be
        config->attrs = new_buffer("attributes", config->numAttrs * sizeof *config->attrs);
    for (unsigned i = 0; i < config->numAttrs; i++) {
        unsigned id = (trial.round + i) % CU_LAUNCH_ATTRIBUTE_MAX;
        config->attrs[i].id = id == UNUSED_ATTRIBUTE ? CU_LAUNCH_ATTRIBUTE_IGNORE : id;
    }
    return config;
}

CUDA_LAUNCH_PARAMS *make_launch_list(unsigned count)
{
    CUDA_LAUNCH_PARAMS *list = new_buffer("launches", count * sizeof *list);
    for (unsigned i = 0; i < count; i++) {
        list[i].function = seed_function();
        list[i].kernelParams = make_listed(list[i].function);
    }
    return list;
}

static void host_function(void *data)
{
    printf("  host function: %p\n", data);
}

static void stream_callback(CUstream stream, CUresult result, void *data)
{
    printf("  stream callback: %p %d %p\n", (void *)stream, result, data);
}

static void log_callback(void *data, CUlogLevel level, char *text, size_t length)
{
    printf("  log callback: %p %d %s %zu\n", data, level, text, length);
}

static void notification(CUasyncNotificationInfo *notice, void *data, CUasyncCallbackHandle handle)
{
    printf("  notification: %d %llx %p %p\n", notice->type, notice->info.overBudget.bytesOverBudget,
           data, (void *)handle);
}

CUhostFn make_host_function(void *data)
{
    return host_function;
}

CUstreamCallback make_stream_callback(CUstream stream, void *data)
{
    return stream_callback;
}

CUlogsCallback make_log_callback(void *data)
{
    return log_callback;
}

CLIENT_CASE(a_host_function_needs_a_known_mode)
{
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuLaunchHostFunc_v2, NULL, host_function, NULL,
           CU_HOST_TASK_SPINWAIT + 1);
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuLaunchHostFunc_v2_ptsz, NULL, NULL, NULL,
           CU_HOST_TASK_SPINWAIT);
}

static void notify_two_devices(void *first_data, void *second_data)
{
    CUasyncCallbackHandle *handle = NEW(CUasyncCallbackHandle);
    TRY(cuDeviceRegisterAsyncNotification, 0, notification, first_data, handle);
    TRY(cuDeviceRegisterAsyncNotification, 1, notification, second_data, handle);
    TRY(cuDeviceUnregisterAsyncNotification, 0, NULL);
}

CASE(notifications_reach_their_functions)
{
    trial_begin("refused", "cuDeviceRegisterAsyncNotification", 0, CUDA_ERROR_NOT_PERMITTED);
    notify_two_devices(NULL, NULL);
    trial_begin("accepted", "cuDeviceRegisterAsyncNotification", 0, CUDA_SUCCESS);
    void *data = seed_pointer();
    notify_two_devices(data, NULL);
}

CASE(notifications_name_their_own_registration)
{
    trial_begin("alike", "cuDeviceRegisterAsyncNotification", 0, CUDA_SUCCESS);
    notify_two_devices(NULL, NULL);
}
