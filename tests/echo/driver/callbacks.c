// A callback runs as soon as it is given, and the caller prints what it was told.
#include <stdio.h>

#include "driver/codecs.h"
#include "echo_driver.h"

#define REGISTRATION_LIMIT 4

static struct registration {
    CUasyncCallback function;
    void *data;
    CUasyncCallbackHandle handle;
} registrations[REGISTRATION_LIMIT];
static size_t registration_count;

static bool should_run(const void *function)
{
    note_room("function", function);
    return function && call_is_watched() && !call_result();
}

void see_host_function(CUhostFn function, void *data)
{
    if (should_run(function))
        function(data);
}

void see_stream_callback(CUstreamCallback function, CUstream stream, void *data)
{
    if (should_run(function))
        function(stream, answer_word("status") % CUDA_ERROR_UNKNOWN, data);
}

void see_log_callback(CUlogsCallback function, void *data)
{
    char text[64];
    int length = snprintf(text, sizeof text, "a line of the log, %lx", answer_word("text"));
    if (should_run(function))
        function(data, answer_word("level") % 2, text, length);
}

// A notification needs its handle, so it comes later: when any other registration ends.
void see_notification(CUasyncCallback function, void *data)
{
    if (should_run(function) && registration_count < REGISTRATION_LIMIT) {
        struct registration *added = &registrations[registration_count++];
        *added = (struct registration){function, data, NULL};
        answer("callback", &added->handle, sizeof added->handle);
    }
}

CUresult cuDeviceUnregisterAsyncNotification(CUdevice device, CUasyncCallbackHandle handle)
{
    CUresult result = echo_cuDeviceUnregisterAsyncNotification(device, handle);
    CUasyncNotificationInfo notice = {CU_ASYNC_NOTIFICATION_TYPE_OVER_BUDGET,
                                      {{answer_word("bytes")}}};
    for (size_t i = 0; i < registration_count; i++)
        if (registrations[i].handle != handle)
            registrations[i].function(&notice, registrations[i].data, registrations[i].handle);
    return result;
}
