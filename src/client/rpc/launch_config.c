#include "client/rpc/launch_config.h"

size_t plain_value_size(CUlaunchAttributeID id)
{
    switch (id) {
    case CU_LAUNCH_ATTRIBUTE_IGNORE:
        return 0;
    case CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP:
        return sizeof(CUlaunchMemSyncDomainMap);
    case CU_LAUNCH_ATTRIBUTE_COOPERATIVE:
    case CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE:
    case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
    case CU_LAUNCH_ATTRIBUTE_PRIORITY:
    case CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN:
    case CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT:
    case CU_LAUNCH_ATTRIBUTE_NVLINK_UTIL_CENTRIC_SCHEDULING:
    case CU_LAUNCH_ATTRIBUTE_PORTABLE_CLUSTER_SIZE_MODE:
    case CU_LAUNCH_ATTRIBUTE_SHARED_MEMORY_MODE:
        return sizeof(int);
    case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
    case CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION:
        return 3 * sizeof(unsigned);
    default:
        return UNKNOWN_SIZE;
    }
}

// Padding and unused bytes are zeroed, so that equal configurations are equal messages.
void put_launch_config(struct call *call, const CUlaunchConfig *config)
{
    put_room(&call->message, config, sizeof *config);
    CUlaunchConfig *clean = config ? message_extend(&call->message, sizeof *clean) : NULL;
    if (!clean)
        return;
    memset(clean, 0, sizeof *clean);
    memcpy(clean, config, offsetof(CUlaunchConfig, sharedMemBytes) + sizeof(unsigned));
    clean->hStream = config->hStream;
    clean->numAttrs = config->numAttrs;
    const CUlaunchAttribute *attributes = config->numAttrs ? config->attrs : NULL;
    put_room(&call->message, attributes, config->numAttrs * sizeof *attributes);
    for (unsigned i = 0; attributes && i < config->numAttrs && !call->message.failed; i++) {
        CUlaunchAttribute attribute = {.id = attributes[i].id};
        memcpy(&attribute.value, &attributes[i].value,
               min_u64(plain_value_size(attribute.id), sizeof attribute.value));
        put_value(&call->message, &attribute, sizeof attribute);
    }
}
