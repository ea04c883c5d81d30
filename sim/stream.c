#include "stream.h"

#include <stdlib.h>

#include "capture.h"

#define HIGHEST_PRIORITY (-5)

static void finish_stream(void *stream)
{
    capture_leave(stream);
}

static struct object_kind stream_kind = {.finish = finish_stream, .reuses_itself = true};

static CUstream stream_new(CUcontext context, unsigned flags)
{
    CUstream stream = queue_find_unused();
    object_adopt(&stream->object, &stream_kind, context);
    stream->context = context;
    stream->flags = flags;
    stream->priority = 0;
    stream->thread_id = 0;
    return stream;
}

static CUstream per_thread_stream(CUcontext context)
{
    static _Thread_local uint64_t thread_id;
    if (!thread_id)
        thread_id = next_id();
    CUstream stream = NULL;
    while ((stream = object_next_child(context, &stream_kind, stream)))
        if (stream->thread_id == thread_id)
            return stream;
    stream = stream_new(context, CU_STREAM_DEFAULT);
    stream->thread_id = thread_id;
    return stream;
}

CUstream stream_legacy(CUcontext context)
{
    if (!context->legacy_stream)
        context->legacy_stream = stream_new(context, CU_STREAM_DEFAULT);
    return context->legacy_stream;
}

CUresult stream_resolve(const struct call *call, CUstream *stream)
{
    if (*stream && *stream != CU_STREAM_LEGACY && *stream != CU_STREAM_PER_THREAD)
        return object_is(*stream, &stream_kind) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
    CUcontext context = NULL;
    TRY(context_resolve(&context));
    if (*stream == CU_STREAM_PER_THREAD || (!*stream && call->per_thread)) {
        *stream = per_thread_stream(context);
        return CUDA_SUCCESS;
    }
    *stream = stream_legacy(context);
    return CUDA_SUCCESS;
}

CUresult stream_submit(CUstream stream, struct work *work)
{
    CUresult result = stream->context->fault ? stream->context->fault : capture_check(stream);
    if (result)
        free(work);
    else if (stream->capture)
        capture_add(stream, work);
    else
        queue_push(stream, work);
    return result;
}

CUresult stream_give(const struct call *call, CUstream stream, struct work *work)
{
    CUresult result = stream_resolve(call, &stream);
    if (!result)
        return stream_submit(stream, work);
    free(work);
    return result;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority)
{
    ENTER(NEED_GOOD_CONTEXT);
    REQUIRE(stream && flags <= CU_STREAM_NON_BLOCKING, INVALID_VALUE);
    *stream = stream_new(call.context, flags);
    if (priority < 0)
        (*stream)->priority = priority < HIGHEST_PRIORITY ? HIGHEST_PRIORITY : priority;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
    return cuStreamCreateWithPriority(stream, flags, 0);
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest)
{
    ENTER(NEED_CONTEXT);
    if (least)
        *least = 0;
    if (greatest)
        *greatest = HIGHEST_PRIORITY;
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream stream)
{
    ENTER(NEED_INIT);
    REQUIRE(object_is(stream, &stream_kind), INVALID_HANDLE);
    TRY(stream->context->fault);
    object_drop(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream)
{
    ENTER(NEED_INIT);
    TRY(stream_resolve(&call, &stream));
    TRY(stream->context->fault);
    TRY(capture_forbid_on_stream(stream));
    return queue_has_reached(queue_position(stream)) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream)
{
    ENTER(NEED_INIT);
    TRY(stream_resolve(&call, &stream));
    TRY(capture_forbid_on_stream(stream));
    CUcontext context = stream->context;
    queue_await(queue_position(stream));
    return context_report(context);
}

CUresult cuStreamGetFlags(CUstream stream, unsigned *flags)
{
    ENTER(NEED_INIT);
    TRY(stream_resolve(&call, &stream));
    return ANSWER(flags, stream->flags);
}

CUresult cuStreamGetPriority(CUstream stream, int *priority)
{
    ENTER(NEED_INIT);
    TRY(stream_resolve(&call, &stream));
    return ANSWER(priority, stream->priority);
}

CUresult cuStreamGetId(CUstream stream, unsigned long long *id)
{
    ENTER(NEED_INIT);
    TRY(stream_resolve(&call, &stream));
    return ANSWER(id, stream->object.id);
}

CUresult cuStreamGetDevice(CUstream stream, CUdevice *device)
{
    ENTER(NEED_INIT);
    TRY(stream_resolve(&call, &stream));
    return ANSWER(device, stream->context->device);
}

CUresult cuStreamGetCtx_v2(CUstream stream, CUcontext *context, CUgreenCtx *green)
{
    ENTER(NEED_INIT);
    TRY(stream_resolve(&call, &stream));
    if (green)
        *green = NULL;
    return ANSWER(context, stream->context);
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context)
{
    return cuStreamGetCtx_v2(stream, context, NULL);
}
