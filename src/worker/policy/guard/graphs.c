// The handles inside the parameters of graphs and their nodes.
#include <stdlib.h>

#include "worker/policy/guard/hooks.h"

// Nodes take a green context in the same field.
static CUresult admit_context(CUcontext context)
{
    return handle_admit(HANDLE(HANDLE_CUcontext, context))
               ? handle_admit(HANDLE(HANDLE_CUgreenCtx, context))
               : CUDA_SUCCESS;
}

static CUresult admit_function(const void *function)
{
    return handle_admit(HANDLE(HANDLE_CUfunction, function));
}

// Beside a function, cuda.h says that the other two are ignored, so programs may leave them unset.
static CUresult admit_kernel(CUfunction function, CUkernel *kernel, CUcontext *context)
{
    if (!function)
        return admit_function(*kernel) ? admit_function(*kernel) : admit_context(*context);
    if (admit_function(*kernel))
        *kernel = NULL;
    if (admit_context(*context))
        *context = NULL;
    return admit_function(function);
}

CUresult admit_kernel_node_v1(const CUDA_KERNEL_NODE_PARAMS_v1 *node)
{
    return admit_function(node->func);
}

CUresult admit_kernel_node(const CUDA_KERNEL_NODE_PARAMS *node)
{
    CUDA_KERNEL_NODE_PARAMS *in_request = (CUDA_KERNEL_NODE_PARAMS *)node;
    return admit_kernel(node->func, &in_request->kern, &in_request->ctx);
}

CUresult admit_memory_operation_node(const CUDA_BATCH_MEM_OP_NODE_PARAMS *node)
{
    return admit_context(node->ctx);
}

#define FIELDS_END(member, last)                                                                   \
    (offsetof(CUgraphNodeParams, member.last) + sizeof((CUgraphNodeParams){0}.member.last))

static const size_t known_bytes[] = {
    [CU_GRAPH_NODE_TYPE_KERNEL] = FIELDS_END(kernel, ctx),
    [CU_GRAPH_NODE_TYPE_MEMCPY] = FIELDS_END(memcpy, copyParams),
    [CU_GRAPH_NODE_TYPE_MEMSET] = FIELDS_END(memset, ctx),
    [CU_GRAPH_NODE_TYPE_HOST] = FIELDS_END(host, ctx),
    [CU_GRAPH_NODE_TYPE_GRAPH] = FIELDS_END(graph, ownership),
    [CU_GRAPH_NODE_TYPE_EMPTY] = offsetof(CUgraphNodeParams, reserved1),
    [CU_GRAPH_NODE_TYPE_WAIT_EVENT] = FIELDS_END(eventWait, event),
    [CU_GRAPH_NODE_TYPE_EVENT_RECORD] = FIELDS_END(eventRecord, ctx),
    [CU_GRAPH_NODE_TYPE_MEM_ALLOC] = FIELDS_END(alloc, dptr),
    [CU_GRAPH_NODE_TYPE_MEM_FREE] = FIELDS_END(free, dptr),
    [CU_GRAPH_NODE_TYPE_BATCH_MEM_OP] = FIELDS_END(memOp, flags),
    [CU_GRAPH_NODE_TYPE_CONDITIONAL] = FIELDS_END(conditional, ctx),
};

// cuda.h demands zeros after a node's fields. A newer driver would find more fields there, and
// handles among them.
static bool has_unknown_fields(const CUgraphNodeParams *node)
{
    static const CUgraphNodeParams zeros;
    if ((unsigned)node->type >= COUNT_OF(known_bytes))
        return true;
    size_t known = round_up(known_bytes[node->type], sizeof(void *));
    return memcmp((const char *)node + known, &zeros, sizeof zeros - known) != 0;
}

CUresult admit_any_node(CUgraphNodeParams *node)
{
    CUresult result;
    if (has_unknown_fields(node))
        return CUDA_ERROR_INVALID_VALUE;
    switch (node->type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
        return admit_kernel(node->kernel.func, &node->kernel.kern, &node->kernel.ctx);
    case CU_GRAPH_NODE_TYPE_MEMCPY:
        result = admit_context(node->memcpy.copyCtx);
        return result ? result : admit_box(&node->memcpy.copyParams);
    case CU_GRAPH_NODE_TYPE_MEMSET:
        return admit_context(node->memset.ctx);
    case CU_GRAPH_NODE_TYPE_GRAPH:
        return handle_admit(HANDLE(HANDLE_CUgraph, node->graph.graph));
    case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
        return handle_admit(HANDLE(HANDLE_CUevent, node->eventWait.event));
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
        result = handle_admit(HANDLE(HANDLE_CUevent, node->eventRecord.event));
        return result ? result : admit_context(node->eventRecord.ctx);
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
        return admit_context(node->memOp.ctx);
    case CU_GRAPH_NODE_TYPE_CONDITIONAL:
        result = handle_admit(HANDLE(HANDLE_CUgraphConditionalHandle, node->conditional.handle));
        return result ? result : admit_context(node->conditional.ctx);
    case CU_GRAPH_NODE_TYPE_HOST:
        return admit_context(node->host.ctx);
    case CU_GRAPH_NODE_TYPE_EMPTY:
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
    case CU_GRAPH_NODE_TYPE_MEM_FREE:
        return CUDA_SUCCESS;
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult admit_new_node(CUgraphNodeParams *node, const CUgraphNode *made)
{
    return made ? admit_any_node(node) : CUDA_ERROR_INVALID_VALUE;
}

void note_new_node(CUresult result, const CUgraphNodeParams *node, const CUgraphNode *made)
{
    if (!result && node->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC)
        note_graph_memory((struct span){node->alloc.dptr, node->alloc.bytesize});
    if (!result && node->type == CU_GRAPH_NODE_TYPE_CONDITIONAL)
        handles_record(HANDLE_CUgraph, node->conditional.phGraph_out, node->conditional.size,
                       ROUTE_OWNED, HANDLE(HANDLE_CUgraphNode, *made));
}

void note_allocation_node(CUresult result, const CUDA_MEM_ALLOC_NODE_PARAMS *node)
{
    if (!result)
        note_graph_memory((struct span){node->dptr, node->bytesize});
}

// A node that was made from a kernel names a function that no other call has given out.
void note_kernel_node_v1(CUresult result, const CUDA_KERNEL_NODE_PARAMS_v1 *node)
{
    if (!result)
        handle_record(HANDLE(HANDLE_CUfunction, node->func), ROUTE_FOUND, NO_HANDLE);
}

void note_kernel_node(CUresult result, const CUDA_KERNEL_NODE_PARAMS *node)
{
    if (result)
        return;
    struct handle kernel = HANDLE(HANDLE_CUkernel, node->kern);
    handle_record(kernel, ROUTE_FOUND, NO_HANDLE);
    handle_record(HANDLE(HANDLE_CUfunction, node->func), node->kern ? ROUTE_OWNED : ROUTE_FOUND,
                  kernel);
    handle_record(HANDLE(HANDLE_CUcontext, node->ctx), ROUTE_FOUND, NO_HANDLE);
}

void note_memory_operation_node(CUresult result, const CUDA_BATCH_MEM_OP_NODE_PARAMS *node)
{
    if (!result)
        handle_record(HANDLE(HANDLE_CUcontext, node->ctx), ROUTE_FOUND, NO_HANDLE);
}

// The contexts that the other kinds of node name are known already.
void note_any_node(CUresult result, const CUgraphNodeParams *node, CUgraphNode handle)
{
    struct handle owner = HANDLE(HANDLE_CUgraphNode, handle);
    if (!result && node->type == CU_GRAPH_NODE_TYPE_KERNEL)
        note_kernel_node(result, &(CUDA_KERNEL_NODE_PARAMS){.func = node->kernel.func,
                                                            .kern = node->kernel.kern,
                                                            .ctx = node->kernel.ctx});
    if (!result && node->type == CU_GRAPH_NODE_TYPE_GRAPH)
        handle_record(HANDLE(HANDLE_CUgraph, node->graph.graph), ROUTE_OWNED, owner);
    if (!result && node->type == CU_GRAPH_NODE_TYPE_CONDITIONAL)
        handles_record(HANDLE_CUgraph, node->conditional.phGraph_out, node->conditional.size,
                       ROUTE_OWNED, owner);
}

void note_captured_nodes(CUresult result, const CUgraphNode **nodes, const size_t *count,
                         CUstream stream)
{
    CUstreamCaptureStatus capture;
    CUgraph graph = NULL;
    if (result || !*nodes || !count)
        return;
    native_driver->cuStreamGetCaptureInfo_v3(stream, &capture, NULL, &graph, NULL, NULL, NULL);
    struct handle owner = HANDLE(HANDLE_CUgraph, graph);
    handle_record(owner, ROUTE_OWNED, NO_HANDLE);
    handles_record(HANDLE_CUgraphNode, *nodes, *count, ROUTE_OWNED, owner);
}

CUresult admit_instantiation(CUDA_GRAPH_INSTANTIATE_PARAMS *parameters)
{
    parameters->hErrNode_out = NULL;
    struct handle stream = HANDLE(HANDLE_CUstream, parameters->hUploadStream);
    if (!(parameters->flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD) && handle_admit(stream))
        parameters->hUploadStream = NULL;
    return handle_admit(HANDLE(HANDLE_CUstream, parameters->hUploadStream));
}

void note_instantiation(CUresult result, const CUDA_GRAPH_INSTANTIATE_PARAMS *parameters)
{
    (void)result; // the node comes with a failure
    handle_record(HANDLE(HANDLE_CUgraphNode, parameters->hErrNode_out), ROUTE_OWNED, NO_HANDLE);
}

CUresult admit_update(CUgraphExecUpdateResultInfo *info)
{
    info->errorNode = info->errorFromNode = NULL;
    return CUDA_SUCCESS;
}

void note_update(CUresult result, const CUgraphExecUpdateResultInfo *info)
{
    (void)result; // the nodes come with a failure
    handle_record(HANDLE(HANDLE_CUgraphNode, info->errorNode), ROUTE_OWNED, NO_HANDLE);
    handle_record(HANDLE(HANDLE_CUgraphNode, info->errorFromNode), ROUTE_OWNED, NO_HANDLE);
}

// Graphs and their launches hold references too, so only the destructor tells of an object's end.
struct user_object {
    CUhostFn destroy;
    void *data;
    _Atomic uint64_t handle;
};

static void end_user_object(void *argument)
{
    struct user_object *object = argument;
    handle_release(HANDLE(HANDLE_CUuserObject, object->handle), handles_moment());
    object->destroy(object->data);
    free(object);
}

CUresult guarded_cuUserObjectCreate(CUuserObject *object_out, void *ptr, CUhostFn destroy,
                                    unsigned initialRefcount, unsigned flags)
{
    struct user_object *object = malloc(sizeof *object);
    if (!object)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *object = (struct user_object){destroy, ptr, 0};
    CUresult result = native_driver->cuUserObjectCreate(object_out, object, end_user_object,
                                                        initialRefcount, flags);
    if (result) {
        free(object);
        return result;
    }
    object->handle = (uint64_t)*object_out;
    handle_record(HANDLE(HANDLE_CUuserObject, *object_out), ROUTE_COUNTED, NO_HANDLE);
    return CUDA_SUCCESS;
}
