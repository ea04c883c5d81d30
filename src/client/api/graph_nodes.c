// The parameters of graph nodes that point to something.
#include "client/api/box_copies.h"
#include "client/api/callbacks.h"
#include "client/api/codecs.h"
#include "client/rpc/returned.h"
#include "client/state/allocations.h"
#include "protocol/arguments.h"
#include "protocol/shapes.h"

#define NODE_SLOT 0

// A confined worker accepts only addresses that it has, so a node borrows until its call returns.
static _Thread_local struct loan *loans;

void put_kernel_node_v1(struct call *call, const CUDA_KERNEL_NODE_PARAMS_v1 *node)
{
    put_blob(&call->message, node, sizeof *node);
    if (node)
        put_kernel_arguments(call, node->func, node->kernelParams, node->extra);
}

void put_kernel_node(struct call *call, const CUDA_KERNEL_NODE_PARAMS *node)
{
    put_blob(&call->message, node, sizeof *node);
    if (node)
        put_kernel_arguments(call, node->func ? node->func : (CUfunction)node->kern,
                             node->kernelParams, node->extra);
}

static CUDA_MEMCPY3D lent(struct call *call, const CUDA_MEMCPY3D *copy)
{
    CUDA_MEMCPY3D_PEER box = {COPY_3D_FIELDS(copy)};
    if (connection_started())
        call->refusal = box_prepare(&box, &loans);
    return (CUDA_MEMCPY3D){COPY_3D_FIELDS(&box)};
}

void put_copy_node(struct call *call, const CUDA_MEMCPY3D *node)
{
    CUDA_MEMCPY3D sent = node ? lent(call, node) : (CUDA_MEMCPY3D){0};
    put_blob(&call->message, node ? &sent : NULL, sizeof sent);
}

void got_copy_node(struct call *call, const CUDA_MEMCPY3D *node)
{
    (void)call, (void)node;
    loans_end(&loans);
}

// The worker puts its own function in place of the program's, and passes this number to it.
static void *number_for(struct call *call, CUhostFn function, void *data)
{
    uint64_t number = callback_for_host_node(function, data);
    if (function && !number)
        call->refusal = CUDA_ERROR_OUT_OF_MEMORY;
    return (void *)number;
}

void put_host_node(struct call *call, const CUDA_HOST_NODE_PARAMS *node)
{
    CUDA_HOST_NODE_PARAMS sent = {0};
    if (node)
        sent = (CUDA_HOST_NODE_PARAMS){node->fn, number_for(call, node->fn, node->userData)};
    put_blob(&call->message, node ? &sent : NULL, sizeof sent);
}

CUresult client_cuGraphHostNodeGetParams(CUgraphNode handle, CUDA_HOST_NODE_PARAMS *node)
{
    CUDA_HOST_NODE_PARAMS got;
    CUresult result = rpc_cuGraphHostNodeGetParams(handle, node ? &got : NULL);
    if (!result &&
        (!node || !callback_look_up((uintptr_t)got.userData, &node->fn, &node->userData)))
        result = CUDA_ERROR_INVALID_VALUE;
    return result;
}

void put_memory_operation_node(struct call *call, const CUDA_BATCH_MEM_OP_NODE_PARAMS *node)
{
    put_blob(&call->message, node, sizeof *node);
    if (node)
        put_blob(&call->message, node->paramArray, node->count * sizeof *node->paramArray);
}

static void put_grants(struct call *call, const CUmemAccessDesc *grants, size_t count)
{
    graphs_allocate = true;
    put_blob(&call->message, count ? grants : NULL, mul_sat(count, sizeof *grants));
}

void put_allocation_node(struct call *call, const CUDA_MEM_ALLOC_NODE_PARAMS *node)
{
    put_blob(&call->message, node, sizeof *node);
    if (node)
        put_grants(call, node->accessDescs, node->accessDescCount);
}

void got_allocation_node(struct call *call, CUDA_MEM_ALLOC_NODE_PARAMS *node)
{
    if (node)
        take_output(&call->reply, &node->dptr, sizeof node->dptr);
}

static CUresult check_type(CUgraphNodeType type)
{
    if (node_type_crosses(type))
        return CUDA_SUCCESS;
    if (type == CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL || type == CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT)
        return REFUSE("an external semaphore node",
                      "semaphores of other APIs cannot be shared with the worker");
    return (unsigned)type > CU_GRAPH_NODE_TYPE_FABRIC_CPY_BATCH
               ? CUDA_ERROR_INVALID_VALUE
               : REFUSE("a node of batched copies or of an external engine",
                        "use a node for each copy");
}

void put_any_node(struct call *call, const CUgraphNodeParams *node)
{
    if (!node) {
        put_blob(&call->message, NULL, 0);
        return;
    }
    CUgraphNodeParams sent = *node;
    if (node->type == CU_GRAPH_NODE_TYPE_HOST)
        sent.host.userData = number_for(call, node->host.fn, node->host.userData);
    if (node->type == CU_GRAPH_NODE_TYPE_MEMCPY)
        sent.memcpy.copyParams = lent(call, &node->memcpy.copyParams);
    put_blob(&call->message, &sent, sizeof sent);
    switch (node->type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
        put_kernel_arguments(call,
                             node->kernel.func ? node->kernel.func : (CUfunction)node->kernel.kern,
                             node->kernel.kernelParams, node->kernel.extra);
        break;
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
        put_grants(call, node->alloc.accessDescs, node->alloc.accessDescCount);
        break;
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
        put_blob(&call->message, node->memOp.paramArray,
                 node->memOp.count * sizeof *node->memOp.paramArray);
        break;
    default:
        call->refusal = call->refusal ? call->refusal : check_type(node->type);
    }
}

void got_any_node(struct call *call, CUgraphNodeParams *node)
{
    loans_end(&loans);
    if (node && node->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC)
        take_output(&call->reply, &node->alloc.dptr, sizeof node->alloc.dptr);
    if (node && node->type == CU_GRAPH_NODE_TYPE_CONDITIONAL) {
        size_t size = node->conditional.size * sizeof(CUgraph);
        CUgraph *bodies = size ? take_blob(&call->reply, size) : NULL;
        if (bodies) // the first body lives as long as the node
            node->conditional.phGraph_out =
                returned_store((uintptr_t)bodies[0], NODE_SLOT, bodies, size, 0);
    }
}

// Sends one of the calls that read a node's parameters, and takes the struct itself.
static CUresult get_node(struct call *call, enum call_number number, CUgraphNode handle, void *node,
                         size_t size)
{
    call_begin(call, number);
    put_word(&call->message, (uintptr_t)handle);
    call->message.failed |= !node;
    CUresult result = call_send(call);
    if (!result)
        take_output(&call->reply, node, size);
    return result;
}

static CUresult keep_arguments(struct call *call, CUgraphNode handle, void ***listed, void ***extra)
{
    struct arguments arguments = take_arguments(&call->reply);
    size_t pointers_at = round_up(arguments.size, sizeof(void *));
    arguments.bytes =
        returned_store((uintptr_t)handle, NODE_SLOT, arguments.bytes, arguments.size,
                       pointers_at - arguments.size + arguments_pointer_bytes(&arguments));
    if (!arguments.bytes)
        return CUDA_ERROR_OUT_OF_MEMORY;
    arguments_point(&arguments, (void **)(arguments.bytes + pointers_at), listed, extra);
    return CUDA_SUCCESS;
}

CUresult client_cuGraphKernelNodeGetParams(CUgraphNode handle, CUDA_KERNEL_NODE_PARAMS_v1 *node)
{
    struct call call;
    CUresult result = get_node(&call, CALL_cuGraphKernelNodeGetParams, handle, node, sizeof *node);
    if (!result)
        result = keep_arguments(&call, handle, &node->kernelParams, &node->extra);
    return call_end(&call, result);
}

CUresult client_cuGraphKernelNodeGetParams_v2(CUgraphNode handle, CUDA_KERNEL_NODE_PARAMS *node)
{
    struct call call;
    CUresult result =
        get_node(&call, CALL_cuGraphKernelNodeGetParams_v2, handle, node, sizeof *node);
    if (!result)
        result = keep_arguments(&call, handle, &node->kernelParams, &node->extra);
    return call_end(&call, result);
}

CUresult client_cuGraphBatchMemOpNodeGetParams(CUgraphNode handle,
                                               CUDA_BATCH_MEM_OP_NODE_PARAMS *node)
{
    struct call call;
    CUresult result =
        get_node(&call, CALL_cuGraphBatchMemOpNodeGetParams, handle, node, sizeof *node);
    if (!result)
        node->paramArray = take_returned(&call, (uintptr_t)handle, NODE_SLOT);
    return call_end(&call, result);
}

CUresult client_cuGraphMemAllocNodeGetParams(CUgraphNode handle, CUDA_MEM_ALLOC_NODE_PARAMS *node)
{
    struct call call;
    CUresult result =
        get_node(&call, CALL_cuGraphMemAllocNodeGetParams, handle, node, sizeof *node);
    if (!result)
        node->accessDescs = take_returned(&call, (uintptr_t)handle, NODE_SLOT);
    return call_end(&call, result);
}

CUresult client_cuGraphNodeGetParams(CUgraphNode handle, CUgraphNodeParams *node)
{
    struct call call;
    CUresult result = get_node(&call, CALL_cuGraphNodeGetParams, handle, node, sizeof *node);
    switch (result ? CU_GRAPH_NODE_TYPE_EMPTY : node->type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
        result = keep_arguments(&call, handle, &node->kernel.kernelParams, &node->kernel.extra);
        break;
    case CU_GRAPH_NODE_TYPE_HOST:
        if (!callback_look_up((uintptr_t)node->host.userData, &node->host.fn, &node->host.userData))
            result = CUDA_ERROR_INVALID_VALUE;
        break;
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
        node->memOp.paramArray = take_returned(&call, (uintptr_t)handle, NODE_SLOT);
        break;
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
        node->alloc.accessDescs = take_returned(&call, (uintptr_t)handle, NODE_SLOT);
        break;
    case CU_GRAPH_NODE_TYPE_CONDITIONAL:
        node->conditional.phGraph_out = take_returned(&call, (uintptr_t)handle, NODE_SLOT);
        break;
    default:
        result = result ? result : check_type(node->type);
    }
    return call_end(&call, result);
}
