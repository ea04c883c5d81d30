#include "worker/api/callbacks.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "os/thread.h"
#include "protocol/channel.h"
#include "protocol/control.h"
#include "worker/core/driver.h"
#include "worker/objects/variables.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // held for a whole callback
// Apart from `lock`, which logs_relay takes for a sign that a callback is running.
static pthread_mutex_t connecting = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t connected = PTHREAD_COND_INITIALIZER;
static struct channel_end channel;

bool callbacks_connect(int channel_file)
{
    pthread_mutex_lock(&connecting);
    bool opened =
        !channel.memory && channel_open(&channel, channel_file, CHANNEL_ASKS, &channel_wait);
    pthread_mutex_unlock(&connecting);
    pthread_cond_broadcast(&connected);
    return opened;
}

static void await_channel(void)
{
    pthread_mutex_lock(&connecting);
    while (!channel.memory)
        pthread_cond_wait(&connected, &connecting);
    pthread_mutex_unlock(&connecting);
}

// Needs the lock.
static void relay_locked(const struct callback_request *request, const char *text)
{
    struct message message;
    message_init(&message);
    put_value(&message, &(struct request_header){0}, sizeof(struct request_header));
    put_value(&message, request, sizeof *request);
    put_string(&message, text);
    await_channel();
    variables_pull();
    channel_send(&channel, &message);
    message_release(&message);
    channel_receive(&channel, &message, sizeof(struct reply_header));
    variables_push();
    message_release(&message);
}

static void relay(struct callback_request request, const char *text)
{
    pthread_mutex_lock(&lock);
    relay_locked(&request, text);
    pthread_mutex_unlock(&lock);
}

void relay_host_function(void *callback)
{
    relay((struct callback_request){.callback = (uintptr_t)callback}, NULL);
}

static void relay_stream_callback(CUstream stream, CUresult result, void *callback)
{
    relay((struct callback_request){(uintptr_t)callback, {(uintptr_t)stream, result}}, NULL);
}

struct log_line {
    struct log_line *next;
    struct callback_request request;
    char text[];
};

static void *relay_late_log(void *argument)
{
    struct log_line *line = argument;
    relay(line->request, line->text);
    free(line);
    return NULL;
}

// The call must not wait for a host function, which may be waiting for it.
void logs_relay(struct log_line **lines)
{
    for (struct log_line *line; (line = *lines);) {
        *lines = line->next;
        if (pthread_mutex_trylock(&lock) == 0) {
            relay_locked(&line->request, line->text);
            pthread_mutex_unlock(&lock);
        } else if (thread_start("culvert-log", relay_late_log, line)) {
            continue;
        }
        free(line);
    }
}

static void keep_log(void *callback, CUlogLevel level, char *text, size_t length)
{
    struct log_line *line =
        driver_is_quiet || !text ? NULL : malloc(sizeof *line + strlen(text) + 1);
    if (!line)
        return;
    *line = (struct log_line){.request = {(uintptr_t)callback, {level, length}}};
    memcpy(line->text, text, strlen(text) + 1);
    if (!serving.logs) {
        logs_relay(&line);
        return;
    }
    struct log_line **end = serving.logs;
    while (*end)
        end = &(*end)->next;
    *end = line;
}

CUresult worker_cvTakeLog(uint64_t *callback, CUlogLevel *level, char *text, size_t capacity,
                          size_t *length)
{
    struct log_line *line = serving.logs ? *serving.logs : NULL;
    if (!line || !callback || !level || !text || !length)
        return CUDA_ERROR_NOT_FOUND;
    *callback = line->request.callback;
    *level = (CUlogLevel)line->request.arguments[0];
    *length = line->request.arguments[1];
    snprintf(text, capacity, "%s", line->text);
    *serving.logs = line->next;
    free(line);
    return CUDA_SUCCESS;
}

static void relay_notification(CUasyncNotificationInfo *notice, void *callback,
                               CUasyncCallbackHandle handle)
{
    relay((struct callback_request){(uintptr_t)callback,
                                    {notice->type, notice->info.overBudget.bytesOverBudget,
                                     (uintptr_t)handle}},
          NULL);
}

CUresult worker_cvAddHostFunction(CUstream stream, uint64_t callback)
{
    return driver->cuLaunchHostFunc(stream, relay_host_function, (void *)callback);
}

CUresult worker_cvAddStreamCallback(CUstream stream, uint64_t callback, unsigned flags)
{
    return driver->cuStreamAddCallback(stream, relay_stream_callback, (void *)callback, flags);
}

CUresult worker_cvCreateUserObject(CUuserObject *object, uint64_t callback, unsigned count,
                                   unsigned flags)
{
    return driver->cuUserObjectCreate(object, (void *)callback, relay_host_function, count, flags);
}

CUresult worker_cvWatchLogs(uint64_t callback, CUlogsCallbackHandle *handle)
{
    return driver->cuLogsRegisterCallback(keep_log, (void *)callback, handle);
}

CUresult worker_cvWatchDevice(CUdevice device, uint64_t callback, CUasyncCallbackHandle *handle)
{
    return driver->cuDeviceRegisterAsyncNotification(device, relay_notification, (void *)callback,
                                                     handle);
}
