// The names of the error codes.
#include "base/numbers.h"
#include "call.h"

static const struct {
    CUresult code;
    const char *name;
} errors[] = {
#include "sim/error_names.inc"
};

CUresult cuGetErrorName(CUresult error, const char **name)
{
    TRY(ANSWER(name, NULL));
    for (size_t i = 0; i < COUNT_OF(errors); i++)
        if (errors[i].code == error)
            return ANSWER(name, errors[i].name);
    return CUDA_ERROR_INVALID_VALUE;
}

// The name without its prefix: not NVIDIA's wording, but enough to tell the two calls apart.
CUresult cuGetErrorString(CUresult error, const char **text)
{
    TRY(cuGetErrorName(error, text));
    *text += strlen(error ? "CUDA_ERROR_" : "CUDA_");
    return CUDA_SUCCESS;
}
