// Serves the queries that a client makes ahead of the program.
#include "protocol/batch.h"
#include "worker/core/driver.h"

// Only calls that the client may repeat or drop without the program seeing a difference.
static bool may_be_batched(unsigned call)
{
    return call < CALL_LIMIT &&
           (call_traits[call].remember || call == CALL_cvDescribeFunction ||
            call == CALL_cuModuleGetFunction || call == CALL_cuLibraryGetKernel ||
            call == CALL_cuLibraryEnumerateKernels || call == CALL_cvLoadIfIdle);
}

// Appends the result and the reply, and gives a reader for the latter.
static CUresult serve_step(struct request *request, unsigned call, bool may_load,
                           struct reader arguments, struct reader *outputs)
{
    struct message *reply = &request->reply;
    uint64_t heading[2] = {0};
    put_value(reply, heading, sizeof heading);
    size_t start = reply->size;
    struct reader rest = request->in;
    request->in = arguments;
    driver_is_quiet = true;
    bool is_allowed = may_be_batched(call) || (may_load && call == CALL_cvLoadLibrary);
    CUresult result = is_allowed ? handlers[call](request) : CUDA_ERROR_NOT_SUPPORTED;
    driver_is_quiet = false;
    request->in = rest;
    if (reply->failed)
        return CUDA_ERROR_OUT_OF_MEMORY;
    heading[0] = result;
    heading[1] = reply->size - start;
    memcpy(reply->bytes + start - sizeof heading, heading, sizeof heading);
    *outputs = reader_of(reply, start);
    return result;
}

static CUresult serve_steps(struct request *request, bool may_load_first)
{
    uint64_t count = take_word(&request->in);
    uint64_t handle = 0;
    bool ended = false;
    if (count > BATCH_STEP_LIMIT)
        return CUDA_ERROR_INVALID_VALUE;
    for (uint64_t i = 0; i < count; i++) {
        struct batch_step step;
        size_t size;
        take_value(&request->in, &step, sizeof step);
        uint8_t *arguments = take_sized_blob(&request->in, &size);
        if (!arguments || step.handle_word > size / sizeof handle)
            return CUDA_ERROR_INVALID_VALUE;
        if (ended)
            continue;
        if (step.handle_word)
            memcpy(arguments + (step.handle_word - 1) * sizeof handle, &handle, sizeof handle);
        struct reader outputs;
        CUresult result = serve_step(request, step.call, may_load_first && !i,
                                     (struct reader){arguments, arguments + size, false}, &outputs);
        if (step.gives_handle && !result)
            take_output(&outputs, &handle, sizeof handle);
        ended = step.gives_handle && (result || !handle);
    }
    return request_is_whole(request) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult serve_cvBatch(struct request *request)
{
    return serve_steps(request, false);
}

CUresult serve_cvCallAndBatch(struct request *request)
{
    return serve_steps(request, true);
}
