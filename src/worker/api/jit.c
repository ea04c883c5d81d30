#include "worker/api/jit.h"

#include <stdlib.h>

#include "worker/api/codecs.h"
#include "worker/policy/guard/guard.h"

// Every log buffer ends in a spare zero byte, so it is a string whatever the driver writes.
void **take_jit_values(struct request *request, unsigned count, const CUjit_option *options)
{
    void **values = take_blob(&request->in, count * sizeof *values);
    request->in.failed |= !guard_jit_options(count, options, values);
    for (unsigned i = 0; values && options && i < count; i++) {
        if (jit_option_is_log(options[i]) && values[i])
            values[i] =
                request_scratch(request, jit_log_capacity(options[i], count, options, values) + 1);
        else if (jit_option_is_list(options[i]))
            values[i] = NULL;
    }
    return values;
}

void give_jit_values(struct request *request, CUresult result, void **values, unsigned count,
                     const CUjit_option *options)
{
    (void)result; // the logs matter most after a failure
    for (unsigned i = 0; values && options && i < count; i++) {
        if (jit_option_is_log(options[i]))
            put_string(&request->reply, values[i]);
        else if (jit_option_is_output(options[i]))
            put_word(&request->reply, (uintptr_t)values[i]);
    }
}

struct jit *jit_clone(unsigned count, const CUjit_option *options, void *const *values)
{
    if (!options || !values)
        count = 0;
    size_t info = jit_log_capacity(CU_JIT_INFO_LOG_BUFFER, count, options, values) + 1;
    size_t errors = jit_log_capacity(CU_JIT_ERROR_LOG_BUFFER, count, options, values) + 1;
    struct jit *jit =
        calloc(1, sizeof *jit + count * (sizeof *values + sizeof *options) + info + errors);
    if (!jit)
        return NULL;
    jit->count = count;
    jit->values = (void **)(jit + 1);
    jit->options = (CUjit_option *)(jit->values + count);
    char *logs = (char *)(jit->options + count);
    for (unsigned i = 0; i < count; i++) {
        jit->options[i] = options[i];
        jit->values[i] = values[i];
        if (jit_option_is_log(options[i]) && values[i])
            jit->values[i] = options[i] == CU_JIT_INFO_LOG_BUFFER ? logs : logs + info;
    }
    return jit;
}

void jit_report(const struct jit *jit, unsigned count, const CUjit_option *options, void **values)
{
    if (!count || count != jit->count || !options || !values ||
        memcmp(options, jit->options, count * sizeof *options) != 0)
        return;
    // Logs first: the outputs replace the capacities.
    for (unsigned i = 0; i < count; i++)
        if (jit_option_is_log(options[i]) && values[i] && jit->values[i])
            memcpy(values[i], jit->values[i],
                   strnlen(jit->values[i], jit_log_capacity(options[i], count, options, values)));
    for (unsigned i = 0; i < count; i++)
        if (jit_option_is_output(options[i]))
            values[i] = jit->values[i];
}
