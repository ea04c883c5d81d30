// A node's parameters are noted whole, less the pointers, and then what those point to.
#include "driver/codecs.h"

static _Thread_local CUDA_HOST_NODE_PARAMS last_host_node;

static void see_kernel(const CUDA_KERNEL_NODE_PARAMS_v1 *node, CUfunction function)
{
    note_bytes("node", node, offsetof(CUDA_KERNEL_NODE_PARAMS_v1, kernelParams));
    see_listed(node->kernelParams, function);
    see_packed(node->extra);
}

void see_kernel_node_v1(const CUDA_KERNEL_NODE_PARAMS_v1 *node)
{
    if (node)
        see_kernel(node, node->func);
}

void see_kernel_node(const CUDA_KERNEL_NODE_PARAMS *node)
{
    if (!node)
        return;
    NOTE(node->kern);
    NOTE(node->ctx);
    see_kernel((const void *)node, node->func ? node->func : (CUfunction)node->kern);
}

void see_copy_node(const CUDA_MEMCPY3D *node)
{
    see_box(node);
}

void see_host_node(const CUDA_HOST_NODE_PARAMS *node)
{
    if (!node)
        return;
    last_host_node = *node;
    see_host_function(node->fn, node->userData);
}

void see_memory_operation_node(const CUDA_BATCH_MEM_OP_NODE_PARAMS *node)
{
    if (!node)
        return;
    NOTE(node->ctx);
    NOTE(node->count);
    NOTE(node->flags);
    note_bytes("operations", node->paramArray, node->count * sizeof *node->paramArray);
}

void see_allocation_node(CUDA_MEM_ALLOC_NODE_PARAMS *node)
{
    if (!node)
        return;
    NOTE(node->poolProps);
    NOTE(node->bytesize);
    NOTE(node->accessDescCount);
    if (node->accessDescCount)
        note_bytes("grants", node->accessDescs, node->accessDescCount * sizeof *node->accessDescs);
    answer_address("dptr", &node->dptr);
}

static void see_conditional_node(CUDA_CONDITIONAL_NODE_PARAMS *node)
{
    note_bytes("node", node, offsetof(CUDA_CONDITIONAL_NODE_PARAMS, phGraph_out));
    NOTE(node->ctx);
    if (call_is_watched())
        answer_kept("bodies", &node->phGraph_out, node->size * sizeof(CUgraph));
}

// The later versions of these structs have the layout of the earlier ones.
void see_any_node(CUgraphNodeParams *node)
{
    if (!node)
        return;
    NOTE(node->type);
    NOTE(node->reserved0);
    NOTE(node->reserved2);
    switch (node->type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
        see_kernel_node((void *)&node->kernel);
        break;
    case CU_GRAPH_NODE_TYPE_MEMCPY:
        note_bytes("node", &node->memcpy, offsetof(CUDA_MEMCPY_NODE_PARAMS, copyParams));
        see_copy_node(&node->memcpy.copyParams);
        break;
    case CU_GRAPH_NODE_TYPE_HOST:
        see_host_node((void *)&node->host);
        break;
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
        see_allocation_node((void *)&node->alloc);
        break;
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
        see_memory_operation_node((void *)&node->memOp);
        break;
    case CU_GRAPH_NODE_TYPE_CONDITIONAL:
        see_conditional_node(&node->conditional);
        break;
    default:
        NOTE(node->reserved1);
    }
}

static bool fill(void *node, size_t size)
{
    note_room("node", node);
    answer("node", node, size);
    return node && !call_result();
}

static void give_arguments(CUDA_KERNEL_NODE_PARAMS_v1 *node)
{
    size_t count = parameter_count(node->func);
    uint8_t *bytes = kept_memory("arguments", count * PARAMETER_STRIDE);
    void **pointers = kept_memory("pointers", (count + 6) * sizeof *pointers);
    bool is_packed = answer_word("form") % 3 == 0;
    node->kernelParams = is_packed ? NULL : pointers;
    node->extra = is_packed ? pointers : NULL;
    for (size_t i = 0; i < count; i++)
        pointers[i] = bytes + i * PARAMETER_STRIDE;
    void *packed[] = {CU_LAUNCH_PARAM_BUFFER_SIZE,
                      &pointers[5],
                      CU_LAUNCH_PARAM_BUFFER_POINTER,
                      bytes,
                      CU_LAUNCH_PARAM_END,
                      (void *)(count * PARAMETER_STRIDE)};
    if (is_packed)
        memcpy(pointers, packed, sizeof packed);
}

void see_kernel_node_v1_room(CUDA_KERNEL_NODE_PARAMS_v1 *node)
{
    if (fill(node, sizeof *node))
        give_arguments(node);
}

void see_kernel_node_room(CUDA_KERNEL_NODE_PARAMS *node)
{
    if (fill(node, sizeof *node))
        give_arguments((void *)node);
}

void see_host_node_room(CUDA_HOST_NODE_PARAMS *node)
{
    if (fill(node, sizeof *node))
        *node = last_host_node;
}

void see_memory_operation_node_room(CUDA_BATCH_MEM_OP_NODE_PARAMS *node)
{
    if (!fill(node, sizeof *node))
        return;
    node->count = kept_count();
    node->paramArray = kept_memory("operations", node->count * sizeof *node->paramArray);
}

void see_allocation_node_room(CUDA_MEM_ALLOC_NODE_PARAMS *node)
{
    if (!fill(node, sizeof *node))
        return;
    node->accessDescCount = kept_count();
    node->accessDescs = kept_memory("grants", node->accessDescCount * sizeof *node->accessDescs);
}

void see_any_node_room(CUgraphNodeParams *node)
{
    static const CUgraphNodeType types[] = {
        CU_GRAPH_NODE_TYPE_KERNEL,       CU_GRAPH_NODE_TYPE_HOST,
        CU_GRAPH_NODE_TYPE_BATCH_MEM_OP, CU_GRAPH_NODE_TYPE_MEM_ALLOC,
        CU_GRAPH_NODE_TYPE_CONDITIONAL,  CU_GRAPH_NODE_TYPE_MEMSET};
    if (!fill(node, sizeof *node))
        return;
    node->type = types[answer_word("type") % (sizeof types / sizeof *types)];
    if (node->type == CU_GRAPH_NODE_TYPE_KERNEL)
        give_arguments((void *)&node->kernel);
    if (node->type == CU_GRAPH_NODE_TYPE_HOST)
        memcpy(&node->host, &last_host_node, sizeof last_host_node);
    if (node->type == CU_GRAPH_NODE_TYPE_BATCH_MEM_OP)
        see_memory_operation_node_room((void *)&node->memOp);
    if (node->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC)
        see_allocation_node_room((void *)&node->alloc);
    if (node->type == CU_GRAPH_NODE_TYPE_CONDITIONAL) {
        node->conditional.size = 1 + kept_count();
        node->conditional.phGraph_out =
            kept_memory("bodies", node->conditional.size * sizeof(CUgraph));
    }
}

CUresult cuStreamBeginRecaptureToGraph(CUstream stream, CUstreamCaptureMode mode, CUgraph graph,
                                       CUgraphRecaptureCallback callback, void *data)
{
    bool is_as_sent = stream == CU_STREAM_PER_THREAD && mode == CU_STREAM_CAPTURE_MODE_RELAXED;
    return is_as_sent && graph && !callback && !data ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
