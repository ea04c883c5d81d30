// The handles inside launches, and the extent of their arguments.
#include <stdlib.h>

#include "worker/policy/guard/hooks.h"

CUresult admit_attribute(const CUlaunchAttributeValue *value, CUlaunchAttributeID attribute)
{
    if (attribute == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT)
        return handle_admit(HANDLE(HANDLE_CUevent, value->programmaticEvent.event));
    if (attribute == CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT)
        return handle_admit(HANDLE(HANDLE_CUevent, value->launchCompletionEvent.event));
    // A newer driver's attribute may hold a handle.
    return (unsigned)attribute > CU_LAUNCH_ATTRIBUTE_SHARED_MEMORY_MODE ? CUDA_ERROR_INVALID_VALUE
                                                                        : CUDA_SUCCESS;
}

CUresult admit_launch_config(const CUlaunchConfig *config)
{
    if (config->numAttrs && !config->attrs)
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = handle_admit(HANDLE(HANDLE_CUstream, config->hStream));
    for (unsigned i = 0; !result && i < config->numAttrs; i++)
        result = admit_attribute(&config->attrs[i].value, config->attrs[i].id);
    return result;
}

CUresult admit_launch_list(const CUDA_LAUNCH_PARAMS *list, unsigned count)
{
    CUresult result = CUDA_SUCCESS;
    for (unsigned i = 0; !result && i < count; i++) {
        result = handle_admit(HANDLE(HANDLE_CUfunction, list[i].function));
        if (!result)
            result = handle_admit(HANDLE(HANDLE_CUstream, list[i].hStream));
    }
    return result;
}

// A function that the driver will not describe, it will not launch either.
static bool fit_parameters(struct handle function, const struct arguments *arguments,
                           bool *described)
{
    struct function_facts facts;
    struct parameter_place *places = calloc(arguments->count + 1, sizeof *places);
    *described =
        places && !describe_function((CUfunction)function.value, function.kind == HANDLE_CUkernel,
                                     &facts, places, arguments->count);
    bool fit = places && (!*described || facts.parameter_count <= arguments->count);
    for (size_t i = 0; *described && fit && i < facts.parameter_count; i++)
        fit = places[i].size <= arguments->size - arguments->offsets[i];
    free(places);
    return fit;
}

// The driver takes as many pointers as the function has parameters, and as many bytes from each as
// that one needs. A layout that was found to fit is recorded as a belonging of the function.
bool guard_arguments_fit(CUfunction function, const struct arguments *arguments)
{
    static atomic_flag said = ATOMIC_FLAG_INIT;
    if (!guard_is_on || arguments->form != ARGUMENTS_LISTED || !function)
        return true;
    const uint64_t heading[] = {(uint64_t)function, arguments->count << 32 | arguments->size};
    struct handle layout = {HANDLE_kernel_arguments,
                            guard_digest(guard_digest(0, heading, sizeof heading),
                                         arguments->offsets,
                                         arguments->count * sizeof *arguments->offsets)};
    if (handle_is_known(layout))
        return true;
    struct handle owner = HANDLE(HANDLE_CUkernel, function);
    if (!handle_is_known(owner))
        owner.kind = HANDLE_CUfunction;
    if (!handle_is_known(owner)) // the call itself is refused
        return true;
    bool described;
    if (!fit_parameters(owner, arguments, &described))
        return !guard_refuse(&said, "a launch", "kernelParams", CUDA_ERROR_INVALID_VALUE);
    if (described)
        handle_record(layout, ROUTE_OWNED, owner);
    return true;
}
