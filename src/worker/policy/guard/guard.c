#include "base/log.h"
#include "protocol/account.h"
#include "protocol/shapes.h"
#include "worker/policy/guard/hooks.h"

bool guard_is_on;

void guard_start(void)
{
    if ((guard_is_on = own_account->terms.confined))
        guard_choose_key();
}

CUresult guard_refuse(atomic_flag *said, const char *call, const char *parameter, CUresult error)
{
    if (!atomic_flag_test_and_set(said))
        log_warn("%s was refused with error %d: `%s` has a handle or an address that is not this "
                 "client's, or is no longer valid",
                 call, error, parameter);
    return error;
}

// The private part of a resource may hold the driver's pointers.
static struct handle digest_of(const CUdevResource *resource)
{
    return HANDLE(HANDLE_CUdevResource,
                  guard_digest((uintptr_t)resource->nextResource, resource->_internal_padding,
                               sizeof resource->_internal_padding));
}

CUresult admit_resources(const CUdevResource *resources, size_t count)
{
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; !result && i < count; i++)
        result = handle_admit(digest_of(&resources[i]));
    return result;
}

void note_resources(CUresult result, const CUdevResource *resources, size_t count)
{
    for (size_t i = 0; !result && i < count; i++)
        handle_record(digest_of(&resources[i]), ROUTE_FOUND, NO_HANDLE);
}

static _Thread_local unsigned split_capacity;

CUresult admit_split(CUdevResource *groups, const unsigned *count)
{
    split_capacity = count ? *count : 0;
    memset(groups, 0, split_capacity * sizeof *groups);
    return CUDA_SUCCESS;
}

void note_split(CUresult result, const CUdevResource *groups, const unsigned *count)
{
    note_resources(result, groups, count ? min_u64(*count, split_capacity) : 0);
}

CUresult admit_remainder(CUdevResource *remainder)
{
    memset(remainder, 0, sizeof *remainder);
    return CUDA_SUCCESS;
}

void note_remainder(CUresult result, const CUdevResource *remainder)
{
    note_resources(result, remainder, 1);
}

static CUresult admit_array(CUresourcetype type, CUarray array, CUmipmappedArray mipmap)
{
    if (type == CU_RESOURCE_TYPE_MIPMAPPED_ARRAY)
        return handle_admit(HANDLE(HANDLE_CUmipmappedArray, mipmap));
    return type == CU_RESOURCE_TYPE_ARRAY ? handle_admit(HANDLE(HANDLE_CUarray, array))
                                          : CUDA_SUCCESS;
}

CUresult admit_resource_description(const CUDA_RESOURCE_DESC *description)
{
    return admit_array(description->resType, description->res.array.hArray,
                       description->res.mipmap.hMipmappedArray);
}

CUresult admit_array_mappings(const CUarrayMapInfo *mappings, unsigned count)
{
    CUresult result = CUDA_SUCCESS;
    for (const CUarrayMapInfo *at = mappings; !result && at < mappings + count; at++) {
        result = admit_array(at->resourceType, at->resource.array, at->resource.mipmap);
        if (!result && at->memOperationType != CU_MEM_OPERATION_TYPE_UNMAP)
            result =
                handle_admit(HANDLE(HANDLE_CUmemGenericAllocationHandle, at->memHandle.memHandle));
    }
    return result;
}

void note_pointer_attribute(CUresult result, const void *value, CUpointer_attribute attribute)
{
    uint64_t handle;
    bool is_pool = attribute == CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE;
    if (result || !value || (!is_pool && attribute != CU_POINTER_ATTRIBUTE_CONTEXT))
        return;
    memcpy(&handle, value, sizeof handle);
    if (handle != UINT64_MAX) // which cvPointerAttribute puts there to see what the driver writes
        handle_record(HANDLE(is_pool ? HANDLE_CUmemoryPool : HANDLE_CUcontext, handle), ROUTE_FOUND,
                      NO_HANDLE);
}

void note_pointer_attributes(CUresult result, void **values, const CUpointer_attribute *attributes,
                             unsigned count)
{
    for (unsigned i = 0; attributes && i < count; i++)
        note_pointer_attribute(result, values[i], attributes[i]);
}

bool guard_jit_options(unsigned count, const CUjit_option *options, void **values)
{
    static atomic_flag said = ATOMIC_FLAG_INIT;
    if (!guard_is_on || !options || !values)
        return true;
    size_t info = jit_log_capacity(CU_JIT_INFO_LOG_BUFFER, count, options, values);
    size_t errors = jit_log_capacity(CU_JIT_ERROR_LOG_BUFFER, count, options, values);
    for (unsigned i = 0; i < count; i++) {
        CUjit_option option = options[i];
        if (option == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES)
            values[i] = (void *)info;
        else if (option == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
            values[i] = (void *)errors;
        else if (option == CU_JIT_GLOBAL_SYMBOL_COUNT || option == CU_JIT_REFERENCED_KERNEL_COUNT ||
                 option == CU_JIT_REFERENCED_VARIABLE_COUNT)
            values[i] = NULL;
        else if ((unsigned)option >= CU_JIT_NUM_OPTIONS && (uintptr_t)values[i] > UINT32_MAX)
            return !guard_refuse(&said, "a JIT option", "value", CUDA_ERROR_INVALID_VALUE);
    }
    return true;
}
