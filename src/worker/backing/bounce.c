#include "worker/backing/bounce.h"

#include <pthread.h>

#include "os/thread.h"

#define THREAD_LIMIT 14 // most of their time goes to the kernel's clearing of new pages
#define THREAD_BYTES (2 * FRAME_BYTES) // the GPU fills one buffer while the other is emptied

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t ended = PTHREAD_COND_INITIALIZER;

struct job {
    CUcontext context;
    const struct bounce *bounces;
    size_t count;
    char *buffers;
    _Atomic size_t next_bounce;
    _Atomic unsigned next_thread;
    _Atomic CUresult error;
    unsigned helpers; // that have not ended
};

// Null if there is none, or it could not be started.
static const struct bounce *start_next(struct job *job, char *buffer, CUstream stream)
{
    size_t index = job->next_bounce++;
    if (index >= job->count || job->error)
        return NULL;
    CUresult result =
        native_driver->cuMemcpyDtoHAsync_v2(buffer, job->bounces[index].from, FRAME_BYTES, stream);
    if (result)
        job->error = result;
    return result ? NULL : &job->bounces[index];
}

static void work(struct job *job)
{
    char *buffers = job->buffers + job->next_thread++ * THREAD_BYTES;
    CUstream stream = NULL; // the legacy stream will do
    native_driver->cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING);
    const struct bounce *arriving = start_next(job, buffers, stream);
    for (size_t turn = 0; arriving; turn++) {
        const struct bounce *arrived = arriving;
        CUresult result = native_driver->cuStreamSynchronize(stream);
        if (result)
            job->error = result;
        arriving = start_next(job, buffers + (turn + 1) % 2 * FRAME_BYTES, stream);
        memcpy(arrived->to, buffers + turn % 2 * FRAME_BYTES, FRAME_BYTES);
    }
    if (stream)
        native_driver->cuStreamDestroy_v2(stream);
}

static void *help(void *argument)
{
    struct job *job = argument;
    struct quiet quiet = quiet_begin();
    if (!native_driver->cuCtxSetCurrent(job->context))
        work(job);
    native_driver->cuCtxSetCurrent(NULL);
    quiet_end(quiet);
    pthread_mutex_lock(&lock);
    job->helpers--;
    pthread_cond_broadcast(&ended);
    pthread_mutex_unlock(&lock);
    return NULL;
}

CUresult bounce_out(CUcontext context, const struct bounce *bounces, size_t count)
{
    struct job job = {.context = context, .bounces = bounces, .count = count};
    uint64_t threads = min_u64(count, min_u64(usable_cores(), THREAD_LIMIT));
    if (!threads)
        return CUDA_SUCCESS;
    CUresult result =
        native_driver->cuMemHostAlloc((void **)&job.buffers, threads * THREAD_BYTES, 0);
    if (result)
        return result;
    pthread_mutex_lock(&lock);
    while (job.helpers + 1 < threads && thread_start("culvert-bounce", help, &job))
        job.helpers++;
    pthread_mutex_unlock(&lock);
    work(&job);
    pthread_mutex_lock(&lock);
    while (job.helpers)
        pthread_cond_wait(&ended, &lock);
    pthread_mutex_unlock(&lock);
    native_driver->cuMemFreeHost(job.buffers);
    return job.error;
}
