#include "client/api/callbacks.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/handle_map.h"
#include "client/hostmem/hooks.h"
#include "client/rpc/channels.h"
#include "client/rpc/waits.h"
#include "os/thread.h"

#define LASTING_BIT ((uint64_t)1 << 63)
#define LOG_LINE_BYTES (16 * KIB)

enum callback_kind {
    HOST_FUNCTION,
    DESTRUCTOR,
    STREAM_CALLBACK,
    LOG_CALLBACK,
    DEVICE_NOTIFICATION
};

struct callback {
    uint64_t kind;
    void *function;
    void *data;
};

static struct handle_map callbacks;
static struct channel_end channel;

// A callback that runs once, and holds up its stream until then.
static void count_outstanding(uint64_t number, const struct callback *callback, int change)
{
    if (!(number & LASTING_BIT) && callback->kind != DESTRUCTOR)
        host_functions_outstanding += change;
}

static void run(const struct callback *callback, const uint64_t arguments[3], char *text)
{
    CUasyncNotificationInfo notice = {(CUasyncNotificationType)arguments[0], {{arguments[1]}}};
    switch (callback->kind) {
    case HOST_FUNCTION:
    case DESTRUCTOR:
        ((CUhostFn)callback->function)(callback->data);
        break;
    case STREAM_CALLBACK:
        ((CUstreamCallback)callback->function)((CUstream)arguments[0], (CUresult)arguments[1],
                                               callback->data);
        break;
    case LOG_CALLBACK:
        ((CUlogsCallback)callback->function)(callback->data, (CUlogLevel)arguments[0], text,
                                             text ? min_u64(arguments[1], strlen(text) + 1) : 0);
        break;
    default:
        ((CUasyncCallback)callback->function)(&notice, callback->data,
                                              (CUasyncCallbackHandle)arguments[2]);
    }
}

static bool find(uint64_t number, struct callback *copy, bool uses_it_up)
{
    state_lock();
    struct callback *callback = handle_map_get(&callbacks, number);
    if (callback)
        *copy = *callback;
    if (uses_it_up && !(number & LASTING_BIT))
        free(handle_map_take(&callbacks, number));
    state_unlock();
    return callback;
}

// It polls again whenever it is woken, so that expect_callback() can get it ready.
static bool await_callback(struct message *message)
{
    while (!ring_poll(&channel.in, &idle_wait))
        counter_sleep(&channel.in.counters->written, channel.in.position + 1, NEVER);
    return channel_receive(&channel, message, sizeof(struct request_header));
}

// The thread's wake-up then overlaps the driver's own.
static void expect_callback(void)
{
    struct futex_counter *written = &channel.memory->request_counters.written;
    if (idle_wait.spin_ns && written->asleep & 1)
        counter_wake(written);
}

static void *serve_callbacks(void *unused)
{
    (void)unused;
    this_thread.in_callback = true;
    thread_wake_promptly();
    struct message message;
    message_init(&message);
    while (await_callback(&message)) {
        struct reader reader = reader_of(&message, sizeof(struct request_header));
        struct callback_request request;
        struct callback callback;
        take_value(&reader, &request, sizeof request);
        char *text = (char *)take_string(&reader);
        if (find(request.callback, &callback, true)) {
            host_memory_before_callback();
            run(&callback, request.arguments, text);
            host_memory_after_callback();
            count_outstanding(request.callback, &callback, -1);
        }
        message_release(&message);
        put_value(&message, &(struct reply_header){0}, sizeof(struct reply_header));
        channel_send(&channel, &message);
        message_release(&message);
    }
    return NULL;
}

static bool start_thread(void)
{
    static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
    static atomic_bool started;
    if (started)
        return true;
    pthread_mutex_lock(&starting);
    if (!started && (channel.memory || channel_connect(&channel, CHANNEL_ANSWERS, 0)))
        started = thread_start("culvert-calls", serve_callbacks, NULL);
    pthread_mutex_unlock(&starting);
    return started;
}

// Equal lasting callbacks share a number, so building graphs again and again adds none.
static uint64_t number_for(struct callback callback, bool lasting)
{
    static uint64_t last_number;
    if (connection_check() || !start_thread())
        return 0;
    state_lock();
    uint64_t number =
        lasting ? hash_bytes(0, &callback, sizeof callback) | LASTING_BIT : ++last_number;
    if (!handle_map_get(&callbacks, number)) {
        struct callback *stored = malloc(sizeof *stored);
        if (stored && handle_map_put(&callbacks, number, stored)) {
            *stored = callback;
            count_outstanding(number, stored, 1);
            if (lasting && callback.kind == HOST_FUNCTION)
                graphs_have_host_functions = true;
        } else {
            free(stored);
            number = 0;
        }
    }
    state_unlock();
    return number;
}

static CUresult why_no_number(const void *function)
{
    CUresult result = connection_check();
    return result ? result : function ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_INVALID_VALUE;
}

static uint64_t enrol(enum callback_kind kind, void *function, void *data, bool lasting)
{
    return function ? number_for((struct callback){kind, function, data}, lasting) : 0;
}

static CUresult withdraw_on_failure(uint64_t number, CUresult result)
{
    struct callback withdrawn;
    if (result && find(number, &withdrawn, true))
        count_outstanding(number, &withdrawn, -1);
    return result;
}

uint64_t callback_for_host_node(CUhostFn function, void *data)
{
    return enrol(HOST_FUNCTION, function, data, true);
}

bool callback_look_up(uint64_t number, CUhostFn *function, void **data)
{
    struct callback callback;
    if (!find(number, &callback, false))
        return false;
    *function = callback.function;
    *data = callback.data;
    return true;
}

CUresult client_cuLaunchHostFunc(CUstream stream, CUhostFn function, void *data)
{
    uint64_t number = enrol(HOST_FUNCTION, function, data, stream_is_capturing(stream));
    if (!number)
        return why_no_number(function);
    CUresult result = withdraw_on_failure(number, rpc_cvAddHostFunction(stream, number));
    expect_callback();
    return result;
}

// The mode only says whether the driver's thread polls while it waits.
CUresult client_cuLaunchHostFunc_v2(CUstream stream, CUhostFn function, void *data, unsigned mode)
{
    return mode > CU_HOST_TASK_SPINWAIT ? CUDA_ERROR_INVALID_VALUE
                                        : client_cuLaunchHostFunc(stream, function, data);
}

CUresult client_cuStreamAddCallback(CUstream stream, CUstreamCallback function, void *data,
                                    unsigned flags)
{
    uint64_t number = enrol(STREAM_CALLBACK, function, data, false);
    return number ? withdraw_on_failure(number, rpc_cvAddStreamCallback(stream, number, flags))
                  : why_no_number(function);
}

CUresult client_cuUserObjectCreate(CUuserObject *object, void *data, CUhostFn destroy,
                                   unsigned count, unsigned flags)
{
    uint64_t number = enrol(DESTRUCTOR, destroy, data, false);
    return number
               ? withdraw_on_failure(number, rpc_cvCreateUserObject(object, number, count, flags))
               : why_no_number(destroy);
}

// As natively, the lines of a failing call reach the program on its thread, before it returns.
static void fetch_logs(void)
{
    char text[LOG_LINE_BYTES];
    struct callback callback;
    uint64_t number;
    CUlogLevel level;
    size_t length;
    while (!rpc_cvTakeLog(&number, &level, text, sizeof text, &length)) {
        text[sizeof text - 1] = '\0';
        if (find(number, &callback, false) && callback.kind == LOG_CALLBACK)
            run(&callback, (uint64_t[3]){level, length}, text);
    }
}

CUresult client_cuLogsRegisterCallback(CUlogsCallback function, void *data,
                                       CUlogsCallbackHandle *handle)
{
    uint64_t number = enrol(LOG_CALLBACK, function, data, true);
    call_fetch_logs = fetch_logs;
    return number ? rpc_cvWatchLogs(number, handle) : why_no_number(function);
}

CUresult client_cuDeviceRegisterAsyncNotification(CUdevice device, CUasyncCallback function,
                                                  void *data, CUasyncCallbackHandle *handle)
{
    uint64_t number = enrol(DEVICE_NOTIFICATION, function, data, true);
    return number ? rpc_cvWatchDevice(device, number, handle) : why_no_number(function);
}
