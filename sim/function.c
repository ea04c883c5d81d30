// What can be asked of a kernel or a function, and set on one.
#include "device.h"
#include "module.h"

static int kernel_attribute(CUkernel kernel, CUdevice device, CUfunction_attribute which)
{
    static const int defaults[CU_FUNC_ATTRIBUTE_MAX] = {
        [CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = MAX_BLOCK_THREADS,
        [CU_FUNC_ATTRIBUTE_NUM_REGS] = 16,
        [CU_FUNC_ATTRIBUTE_PTX_VERSION] = 90,
        [CU_FUNC_ATTRIBUTE_BINARY_VERSION] = 90,
        [CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES] = DEFAULT_SHARED_BYTES,
        [CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT] = CU_SHAREDMEM_CARVEOUT_DEFAULT,
    };
    if (kernel->on_device[device].set & 1U << which)
        return kernel->on_device[device].values[which];
    if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK && kernel->twin->thread_limit)
        return kernel->twin->thread_limit;
    return defaults[which];
}

int function_attribute(CUfunction function, CUfunction_attribute which)
{
    if (function->settings.set & 1U << which)
        return function->settings.values[which];
    return kernel_attribute(function->kernel, function->module->context->device, which);
}

static CUresult set_attribute(struct attribute_settings *settings, CUfunction_attribute which,
                              int value)
{
    if (which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
        REQUIRE(value >= 0 && value <= MAX_SHARED_BYTES, INVALID_VALUE);
    else if (which == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT)
        REQUIRE(value >= -1 && value <= 100, INVALID_VALUE);
    else
        REQUIRE(which >= CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH && which < CU_FUNC_ATTRIBUTE_MAX,
                INVALID_VALUE);
    settings->values[which] = value;
    settings->set |= 1U << which;
    return CUDA_SUCCESS;
}

static CUresult describe_parameter(CUkernel kernel, size_t index, size_t *offset, size_t *size)
{
    REQUIRE(index < PARAMETER_LIMIT && kernel->twin->parameters[index].size, INVALID_VALUE);
    if (size)
        *size = kernel->twin->parameters[index].size;
    return ANSWER(offset, kernel->twin->parameters[index].offset);
}

// Only launches and occupancy queries take a kernel in place of a function.
static CUresult check_function(CUfunction function)
{
    return object_is(function, &function_kind) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

static CUresult check_kernel(CUkernel kernel)
{
    return object_is(kernel, &kernel_kind) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function)
{
    ENTER(NEED_INIT);
    TRY(check_function(function));
    REQUIRE((unsigned)which < CU_FUNC_ATTRIBUTE_MAX, INVALID_VALUE);
    return ANSWER(value, function_attribute(function, which));
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value)
{
    ENTER(NEED_INIT);
    TRY(check_function(function));
    return set_attribute(&function->settings, which, value);
}

CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config)
{
    ENTER(NEED_INIT);
    return check_function(function);
}

CUresult cuFuncGetName(const char **name, CUfunction function)
{
    ENTER(NEED_INIT);
    TRY(check_function(function));
    return ANSWER(name, function->kernel->name);
}

CUresult cuFuncGetModule(CUmodule *module, CUfunction function)
{
    ENTER(NEED_INIT);
    TRY(check_function(function));
    return ANSWER(module, function->module);
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t *offset, size_t *size)
{
    ENTER(NEED_INIT);
    TRY(check_function(function));
    return describe_parameter(function->kernel, index, offset, size);
}

CUresult cuFuncLoad(CUfunction function)
{
    ENTER(NEED_INIT);
    return check_function(function);
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel)
{
    ENTER(NEED_GOOD_CONTEXT);
    TRY(check_kernel(kernel));
    TRY(ANSWER(function, (CUfunction)kernel));
    return function_resolve(function, call.context);
}

CUresult cuKernelGetLibrary(CUlibrary *library, CUkernel kernel)
{
    ENTER(NEED_INIT);
    TRY(check_kernel(kernel));
    return ANSWER(library, kernel->library);
}

CUresult cuKernelGetAttribute(int *value, CUfunction_attribute which, CUkernel kernel,
                              CUdevice device)
{
    ENTER(NEED_INIT);
    TRY(check_kernel(kernel));
    TRY(device_check(device));
    REQUIRE((unsigned)which < CU_FUNC_ATTRIBUTE_MAX, INVALID_VALUE);
    return ANSWER(value, kernel_attribute(kernel, device, which));
}

CUresult cuKernelSetAttribute(CUfunction_attribute which, int value, CUkernel kernel,
                              CUdevice device)
{
    ENTER(NEED_INIT);
    TRY(check_kernel(kernel));
    TRY(device_check(device));
    return set_attribute(&kernel->on_device[device], which, value);
}

CUresult cuKernelSetCacheConfig(CUkernel kernel, CUfunc_cache config, CUdevice device)
{
    ENTER(NEED_INIT);
    TRY(device_check(device));
    return check_kernel(kernel);
}

CUresult cuKernelGetName(const char **name, CUkernel kernel)
{
    ENTER(NEED_INIT);
    TRY(check_kernel(kernel));
    return ANSWER(name, kernel->name);
}

CUresult cuKernelGetParamInfo(CUkernel kernel, size_t index, size_t *offset, size_t *size)
{
    ENTER(NEED_INIT);
    TRY(check_kernel(kernel));
    return describe_parameter(kernel, index, offset, size);
}
