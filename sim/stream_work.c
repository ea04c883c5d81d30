// Work other than kernels and copies: host functions, and writing or awaiting a word of memory.
#include "allocation.h"
#include "capture.h"
#include "stream.h"

#define COMPARISON_MASK 3U

static CUresult run_host_function(struct work *work, CUcontext context)
{
    pthread_mutex_lock(&sim_lock);
    CUresult status = context_report(context);
    pthread_mutex_unlock(&sim_lock);
    if (work->host.callback)
        work->host.callback(work->host.stream, status, work->host.argument);
    else
        work->host.function(work->host.argument);
    return CUDA_SUCCESS;
}

struct work *work_for_host_function(CUhostFn function, void *argument)
{
    struct work *work = work_new(run_host_function, CU_GRAPH_NODE_TYPE_HOST, 0);
    work->host.function = function;
    work->host.argument = argument;
    return work;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument)
{
    ENTER(NEED_INIT);
    REQUIRE(function, INVALID_VALUE);
    return stream_give(&call, stream, work_for_host_function(function, argument));
}

CUresult cuStreamAddCallback(CUstream handle, CUstreamCallback callback, void *argument,
                             unsigned flags)
{
    ENTER(NEED_INIT);
    CUstream stream = handle;
    REQUIRE(callback && flags == 0, INVALID_VALUE);
    TRY(stream_resolve(&call, &stream));
    TRY(capture_forbid_on_stream(stream));
    struct work *work = work_for_host_function(NULL, argument);
    work->host.callback = callback;
    work->host.stream = handle;
    work->runs_after_fault = true;
    return stream_submit(stream, work);
}

static CUresult run_word_write(struct work *work, CUcontext context)
{
    if (work->word.size == sizeof(uint32_t))
        __atomic_store_n((uint32_t *)work->word.address, work->word.value, __ATOMIC_SEQ_CST);
    else
        __atomic_store_n((uint64_t *)work->word.address, work->word.value, __ATOMIC_SEQ_CST);
    return CUDA_SUCCESS;
}

static bool word_has_arrived(const struct work *work)
{
    // Words are compared at the top of 64 bits, so that both sizes wrap around alike.
    unsigned shift = work->word.size == sizeof(uint32_t) ? 32 : 0;
    uint64_t now = shift ? __atomic_load_n((uint32_t *)work->word.address, __ATOMIC_SEQ_CST)
                         : __atomic_load_n((uint64_t *)work->word.address, __ATOMIC_SEQ_CST);
    uint64_t wanted = work->word.value;
    switch (work->word.comparison) {
    case CU_STREAM_WAIT_VALUE_GEQ:
        return (int64_t)((now - wanted) << shift) >= 0;
    case CU_STREAM_WAIT_VALUE_EQ:
        return now == wanted;
    case CU_STREAM_WAIT_VALUE_AND:
        return now & wanted;
    default:
        return ~(now | wanted) << shift;
    }
}

static CUresult run_word_wait(struct work *work, CUcontext context)
{
    while (!word_has_arrived(work) && queue_keep_waiting(context))
        ;
    return CUDA_SUCCESS;
}

struct work *work_for_word_write(void *address, uint64_t value, unsigned size)
{
    struct work *work = work_new(run_word_write, CU_GRAPH_NODE_TYPE_BATCH_MEM_OP, 0);
    work->word.address = address;
    work->word.value = value;
    work->word.size = size;
    return work;
}

struct work *work_for_word_wait(void *address, uint64_t value, unsigned size, unsigned comparison)
{
    struct work *work = work_for_word_write(address, value, size);
    work->run = run_word_wait;
    work->word.comparison = comparison;
    return work;
}

static CUresult write_word(const struct call *call, CUstream stream, CUdeviceptr address,
                           uint64_t value, unsigned size, unsigned flags)
{
    REQUIRE(address % size == 0 && allocation_holding(address, size), INVALID_VALUE);
    REQUIRE(flags <= CU_STREAM_WRITE_VALUE_NO_MEMORY_BARRIER, INVALID_VALUE);
    return stream_give(call, stream, work_for_word_write((void *)address, value, size));
}

static CUresult await_word(const struct call *call, CUstream stream, CUdeviceptr address,
                           uint64_t value, unsigned size, unsigned flags)
{
    REQUIRE(address % size == 0 && allocation_holding(address, size), INVALID_VALUE);
    REQUIRE(flags <= COMPARISON_MASK, INVALID_VALUE);
    return stream_give(call, stream, work_for_word_wait((void *)address, value, size, flags));
}

CUresult cuStreamWriteValue32_v2(CUstream stream, CUdeviceptr at, cuuint32_t value, unsigned flags)
{
    ENTER(NEED_INIT);
    return write_word(&call, stream, at, value, sizeof value, flags);
}

CUresult cuStreamWriteValue64_v2(CUstream stream, CUdeviceptr at, cuuint64_t value, unsigned flags)
{
    ENTER(NEED_INIT);
    return write_word(&call, stream, at, value, sizeof value, flags);
}

CUresult cuStreamWaitValue32_v2(CUstream stream, CUdeviceptr at, cuuint32_t value, unsigned flags)
{
    ENTER(NEED_INIT);
    return await_word(&call, stream, at, value, sizeof value, flags);
}

CUresult cuStreamWaitValue64_v2(CUstream stream, CUdeviceptr at, cuuint64_t value, unsigned flags)
{
    ENTER(NEED_INIT);
    return await_word(&call, stream, at, value, sizeof value, flags);
}

static CUresult submit_operation(const struct call *call, CUstream stream,
                                 const CUstreamBatchMemOpParams *operation)
{
    const struct CUstreamMemOpWaitValueParams_st *wait = &operation->waitValue;
    const struct CUstreamMemOpWriteValueParams_st *write = &operation->writeValue;
    switch (operation->operation) {
    case CU_STREAM_MEM_OP_WAIT_VALUE_32:
        return await_word(call, stream, wait->address, wait->value, 4, wait->flags);
    case CU_STREAM_MEM_OP_WAIT_VALUE_64:
        return await_word(call, stream, wait->address, wait->value64, 8, wait->flags);
    case CU_STREAM_MEM_OP_WRITE_VALUE_32:
        return write_word(call, stream, write->address, write->value, 4, write->flags);
    case CU_STREAM_MEM_OP_WRITE_VALUE_64:
        return write_word(call, stream, write->address, write->value64, 8, write->flags);
    default:
        return CUDA_ERROR_NOT_SUPPORTED;
    }
}

CUresult cuStreamBatchMemOp_v2(CUstream stream, unsigned count,
                               CUstreamBatchMemOpParams *operations, unsigned flags)
{
    ENTER(NEED_INIT);
    REQUIRE((operations || !count) && flags == 0, INVALID_VALUE);
    for (unsigned i = 0; i < count; i++)
        TRY(submit_operation(&call, stream, &operations[i]));
    return CUDA_SUCCESS;
}
