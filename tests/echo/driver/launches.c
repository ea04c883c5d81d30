#include "driver/codecs.h"
#include "echo_driver.h"

#define VALUE_BYTES(member) sizeof(((CUlaunchAttributeValue *)0)->member)

static CUresult describe(CUresult result, size_t index, size_t *offset, size_t *size)
{
    if (result)
        return result;
    if (offset)
        *offset = index * PARAMETER_STRIDE;
    if (size)
        *size = parameter_size(index);
    return CUDA_SUCCESS;
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t *offset, size_t *size)
{
    if (index >= parameter_count(function))
        return CUDA_ERROR_INVALID_VALUE;
    return describe(echo_cuFuncGetParamInfo(function, index, offset, size), index, offset, size);
}

CUresult cuKernelGetParamInfo(CUkernel kernel, size_t index, size_t *offset, size_t *size)
{
    if (index >= parameter_count(kernel))
        return CUDA_ERROR_INVALID_VALUE;
    return describe(echo_cuKernelGetParamInfo(kernel, index, offset, size), index, offset, size);
}

CUresult cuOccupancyMaxPotentialBlockSize(int *grid, int *block, CUfunction function,
                                          CUoccupancyB2DSize callback, size_t shared, int limit)
{
    return cuOccupancyMaxPotentialBlockSizeWithFlags(grid, block, function, callback, shared, limit,
                                                     CU_OCCUPANCY_DEFAULT);
}

void see_listed(void **listed, CUfunction function)
{
    if (!listed)
        note_bytes("arguments", NULL, 0);
    for (size_t i = 0; listed && call_is_watched() && i < parameter_count(function); i++)
        note_bytes("argument", listed[i], parameter_size(i));
}

void see_packed(void **extra)
{
    const void *bytes = NULL;
    size_t size = 0;
    for (; extra && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER)
            bytes = extra[1];
        else
            size = *(size_t *)extra[1];
    }
    note_bytes("packed", bytes, size);
}

// How much of each attribute's value has a meaning.
static const size_t value_bytes[] = {
    [CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW] = VALUE_BYTES(accessPolicyWindow),
    [CU_LAUNCH_ATTRIBUTE_COOPERATIVE] = VALUE_BYTES(cooperative),
    [CU_LAUNCH_ATTRIBUTE_SYNCHRONIZATION_POLICY] = VALUE_BYTES(syncPolicy),
    [CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION] = VALUE_BYTES(clusterDim),
    [CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE] =
        VALUE_BYTES(clusterSchedulingPolicyPreference),
    [CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION] =
        VALUE_BYTES(programmaticStreamSerializationAllowed),
    [CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT] = VALUE_BYTES(programmaticEvent),
    [CU_LAUNCH_ATTRIBUTE_PRIORITY] = VALUE_BYTES(priority),
    [CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP] = VALUE_BYTES(memSyncDomainMap),
    [CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN] = VALUE_BYTES(memSyncDomain),
    [CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION] = VALUE_BYTES(preferredClusterDim),
    [CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT] = VALUE_BYTES(launchCompletionEvent),
    [CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE] = VALUE_BYTES(deviceUpdatableKernelNode),
    [CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT] = VALUE_BYTES(sharedMemCarveout),
    [CU_LAUNCH_ATTRIBUTE_NVLINK_UTIL_CENTRIC_SCHEDULING] = VALUE_BYTES(nvlinkUtilCentricScheduling),
};

void see_launch_config(const CUlaunchConfig *config)
{
    if (!config)
        return;
    note_bytes("shape", config, offsetof(CUlaunchConfig, sharedMemBytes));
    NOTE(config->sharedMemBytes);
    NOTE(config->hStream);
    NOTE(config->numAttrs);
    for (unsigned i = 0; config->attrs && i < config->numAttrs; i++) {
        CUlaunchAttributeID id = config->attrs[i].id;
        CUlaunchAttributeValue *value = &config->attrs[i].value;
        NOTE(id);
        note_bytes("value", value, id < COUNT_OF(value_bytes) ? value_bytes[id] : 0);
        if (id == CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE && call_is("cuLaunchKernelEx"))
            answer("node", &value->deviceUpdatableKernelNode.devNode, sizeof(CUgraphDeviceNode));
    }
}

void see_launch_list(const CUDA_LAUNCH_PARAMS *list, unsigned count)
{
    for (unsigned i = 0; list && i < count; i++) {
        note_bytes("launch", &list[i], offsetof(CUDA_LAUNCH_PARAMS, kernelParams));
        see_listed(list[i].kernelParams, list[i].function);
    }
}
