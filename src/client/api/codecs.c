// The codecs of contexts, JIT options and kernel arguments. Those of graph nodes are apart.
#include "client/api/codecs.h"

#include "client/rpc/prefetch.h"
#include "protocol/arguments.h"

void put_context_parameters(struct call *call, const CUctxCreateParams *parameters)
{
    put_blob(&call->message, parameters, sizeof *parameters);
    if (!parameters)
        return;
    if (parameters->cigParams)
        call->refusal = REFUSE("cuCtxCreate with cigParams", "it needs a graphics API's queue");
    put_blob(&call->message, parameters->execAffinityParams,
             mul_sat((uint64_t)parameters->numExecAffinityParams, sizeof(CUexecAffinityParam)));
}

void put_jit_values(struct call *call, void **values, unsigned count, const CUjit_option *options)
{
    call->refusal = jit_options_check(count, options, values);
    put_blob(&call->message, values, count * sizeof *values);
}

CUresult jit_options_check(unsigned count, const CUjit_option *options, void *const *values)
{
    if (count && (!options || !values))
        return CUDA_ERROR_INVALID_VALUE;
    for (unsigned i = 0; i < count; i++)
        if (jit_option_is_list(options[i]) && values[i])
            return REFUSE("a JIT option that lists symbols",
                          "its names and host addresses do not reach the worker");
    return CUDA_SUCCESS;
}

// An option that keeps its value is not written: the array may be constant.
void got_jit_values(struct call *call, void **values, unsigned count, const CUjit_option *options)
{
    if (!values || !options)
        return;
    size_t info = jit_log_capacity(CU_JIT_INFO_LOG_BUFFER, count, options, values);
    size_t errors = jit_log_capacity(CU_JIT_ERROR_LOG_BUFFER, count, options, values);
    for (unsigned i = 0; i < count; i++) {
        if (jit_option_is_log(options[i])) {
            const char *text = take_string(&call->reply);
            size_t capacity = options[i] == CU_JIT_INFO_LOG_BUFFER ? info : errors;
            if (text && values[i])
                memcpy(values[i], text, min_u64(strlen(text) + 1, capacity));
        } else if (jit_option_is_output(options[i])) {
            void *value = (void *)take_word(&call->reply);
            if (!call->reply.failed && value != values[i])
                values[i] = value;
        }
    }
}

uint64_t put_arguments_of(struct call *call, const struct function *function, void **listed,
                          void **extra)
{
    // Without a function the driver refuses, and it is left to say how.
    return function ? put_arguments(&call->message, function->places, function->parameter_count,
                                    listed, extra)
                    : put_arguments(&call->message, NULL, 0, NULL, NULL);
}

void put_kernel_arguments(struct call *call, CUfunction function, void **listed, void **extra)
{
    state_lock();
    put_arguments_of(call, function ? function_find_or_describe(function, &call->refusal) : NULL,
                     listed, extra);
    state_unlock();
}

void put_launch_list(struct call *call, const CUDA_LAUNCH_PARAMS *list, unsigned count)
{
    put_blob(&call->message, list, count * sizeof *list);
    for (unsigned i = 0; list && i < count && !call->message.failed; i++)
        put_kernel_arguments(call, list[i].function, list[i].kernelParams, NULL);
}
