#include "worker/backing/waits.h"

#include <pthread.h>
#include <sched.h>

#include "base/clock.h"

#define BRIEF_WAIT_NS (2 * NS_PER_MS) // for the launches that came just ahead of the request

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int captures; // with those that are beginning
static _Atomic uint32_t peer_users[SWAP_GPU_LIMIT];

void captures_count(int step)
{
    pthread_mutex_lock(&lock);
    captures += step;
    pthread_mutex_unlock(&lock);
}

bool captures_exclude(void)
{
    pthread_mutex_lock(&lock);
    if (!captures)
        return true;
    pthread_mutex_unlock(&lock);
    return false;
}

void captures_admit(void)
{
    pthread_mutex_unlock(&lock);
}

void note_peer_user(CUdevice user, CUdevice owner)
{
    if ((unsigned)user < SWAP_GPU_LIMIT && (unsigned)owner < SWAP_GPU_LIMIT && user != owner)
        peer_users[owner] |= 1U << user;
}

// Only the driver can wait for a context without spoiling its captures, and it does so in a free.
static CUresult allocate_and_free(void)
{
    CUdeviceptr probe;
    CUresult result = native_driver->cuMemAlloc_v2(&probe, 1);
    return result ? result : native_driver->cuMemFree_v2(probe);
}

CUresult judge_by_captures(void)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    if (!captures)
        return CUDA_SUCCESS;
    native_driver->cuThreadExchangeStreamCaptureMode(&mode);
    bool is_relaxed = mode == CU_STREAM_CAPTURE_MODE_RELAXED;
    native_driver->cuThreadExchangeStreamCaptureMode(&mode);
    CUresult result = is_relaxed ? CUDA_SUCCESS : allocate_and_free();
    return result == CUDA_ERROR_OUT_OF_MEMORY ? CUDA_SUCCESS : result;
}

// Null on failure. Needs the captures excluded.
static CUevent record_context(CUcontext context)
{
    CUevent event = NULL;
    if (native_driver->cuEventCreate(&event, CU_EVENT_DISABLE_TIMING) ||
        !native_driver->cuCtxRecordEvent(context, event))
        return event;
    native_driver->cuEventDestroy_v2(event);
    return NULL;
}

bool await_context_briefly(void)
{
    CUcontext context = NULL;
    if (native_driver->cuCtxGetCurrent(&context) || !context || !captures_exclude())
        return false;
    struct quiet quiet = quiet_begin();
    CUevent event = record_context(context);
    captures_admit();
    CUresult result = CUDA_ERROR_NOT_READY;
    for (int64_t deadline = clock_ns() + BRIEF_WAIT_NS;
         event && (result = native_driver->cuEventQuery(event)) == CUDA_ERROR_NOT_READY &&
         clock_ns() < deadline;)
        sched_yield();
    if (event) {
        result = result ?: native_driver->cuEventSynchronize(event);
        native_driver->cuEventDestroy_v2(event);
    }
    quiet_end(quiet);
    return !result;
}

// Captures are kept out only while the event is recorded, since the wait may depend on their
// thread.
static CUresult await_current(CUcontext context)
{
    const struct driver *cuda = native_driver;
    if (!captures_exclude())
        return allocate_and_free();
    struct quiet quiet = quiet_begin();
    CUevent event = record_context(context);
    CUresult result = event ? CUDA_SUCCESS : cuda->cuCtxSynchronize();
    captures_admit();
    if (event) {
        result = cuda->cuEventSynchronize(event);
        cuda->cuEventDestroy_v2(event);
    }
    quiet_end(quiet);
    return result;
}

static CUresult await_context(CUcontext context, CUdevice device, void *unused)
{
    (void)device, (void)unused;
    CUresult result = native_driver->cuCtxPushCurrent_v2(context);
    if (result)
        return result;
    result = await_current(context);
    native_driver->cuCtxPopCurrent_v2(&context);
    return result;
}

CUresult await_users(CUcontext owner, CUdevice device)
{
    uint32_t devices = peer_users[device] | (owner ? 0 : 1U << device);
    CUresult result = owner ? await_context(owner, device, NULL) : CUDA_SUCCESS;
    return result || !devices ? result : contexts_visit(devices, await_context, NULL);
}
