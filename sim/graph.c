#include "graph.h"

#include <stdlib.h>

#include "capture.h"
#include "event.h"
#include "module.h"
#include "stream.h"

// Its graph is a private copy.
struct CUgraphExec_st {
    struct object object;
    CUgraph graph;
    cuuint64_t flags;
};

size_t node_set_count(const struct node_set *set)
{
    return set ? set->count : 0;
}

bool node_set_has(const struct node_set *set, CUgraphNode node)
{
    for (size_t i = 0; i < node_set_count(set); i++)
        if (set->nodes[i] == node)
            return true;
    return false;
}

void node_set_add(struct node_set **set, CUgraphNode node)
{
    size_t count = node_set_count(*set);
    if (node_set_has(*set, node))
        return;
    *set = realloc(*set, sizeof **set + (count + 1) * sizeof(CUgraphNode));
    if (!*set)
        abort();
    (*set)->nodes[count] = node;
    (*set)->count = count + 1;
}

void node_set_add_all(struct node_set **set, const struct node_set *more)
{
    for (size_t i = 0; i < node_set_count(more); i++)
        node_set_add(set, more->nodes[i]);
}

void node_set_clear(struct node_set **set)
{
    free(*set);
    *set = NULL;
}

static void finish_graph(void *graph)
{
    free(((CUgraph)graph)->nodes);
}

static void finish_node(void *object)
{
    CUgraphNode node = object;
    free(node->work);
    free(node->dependencies);
}

struct object_kind graph_kind = {sizeof(struct CUgraph_st), .finish = finish_graph};
static struct object_kind node_kind = {sizeof(struct CUgraphNode_st), .finish = finish_node};
static struct object_kind executable_kind = {.size = sizeof(struct CUgraphExec_st)};

CUgraphNode graph_add(CUgraph graph, struct work *work, struct node_set *dependencies)
{
    CUgraphNode node = object_new(&node_kind, graph);
    node->index = node_set_count(graph->nodes);
    node->work = work;
    node->dependencies = dependencies;
    node_set_add(&graph->nodes, node);
    return node;
}

static CUgraph duplicate(CUgraph original, void *owner)
{
    CUgraph graph = object_new(&graph_kind, owner);
    for (size_t i = 0; i < node_set_count(original->nodes); i++) {
        CUgraphNode node = original->nodes->nodes[i];
        struct node_set *dependencies = NULL;
        for (size_t d = 0; d < node_set_count(node->dependencies); d++)
            node_set_add(&dependencies, graph->nodes->nodes[node->dependencies->nodes[d]->index]);
        graph_add(graph, work_duplicate(node->work), dependencies);
    }
    return graph;
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags)
{
    ENTER(NEED_INIT);
    REQUIRE(flags == 0, INVALID_VALUE);
    return ANSWER(graph, object_new(&graph_kind, NULL));
}

CUresult cuGraphClone(CUgraph *clone, CUgraph graph)
{
    ENTER(NEED_INIT);
    REQUIRE(object_is(graph, &graph_kind), INVALID_VALUE);
    return ANSWER(clone, duplicate(graph, NULL));
}

CUresult cuGraphDestroy(CUgraph graph)
{
    ENTER(NEED_INIT);
    REQUIRE(object_is(graph, &graph_kind), INVALID_VALUE);
    REQUIRE(!graph->capture, ILLEGAL_STATE);
    object_drop(graph);
    return CUDA_SUCCESS;
}

// Takes the work over even on failure.
static CUresult add_node(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies,
                         size_t count, struct work *work)
{
    bool valid = node && object_is(graph, &graph_kind) && (dependencies || !count);
    for (size_t i = 0; valid && i < count; i++)
        valid = node_set_has(graph->nodes, dependencies[i]);
    if (!valid) {
        free(work);
        return CUDA_ERROR_INVALID_VALUE;
    }
    struct node_set *set = NULL;
    for (size_t i = 0; i < count; i++)
        node_set_add(&set, dependencies[i]);
    *node = graph_add(graph, work, set);
    return CUDA_SUCCESS;
}

static CUresult work_for_kernel_node(struct work **work, const CUDA_KERNEL_NODE_PARAMS *kernel)
{
    REQUIRE(kernel, INVALID_VALUE);
    struct shape shape = {{kernel->gridDimX, kernel->gridDimY, kernel->gridDimZ},
                          {kernel->blockDimX, kernel->blockDimY, kernel->blockDimZ},
                          kernel->sharedMemBytes};
    CUcontext context = kernel->func ? NULL : kernel->ctx;
    TRY(context_resolve(&context));
    return work_for_kernel(work, context, kernel->func ? kernel->func : (CUfunction)kernel->kern,
                           shape, kernel->kernelParams, kernel->extra);
}

CUresult cuGraphAddKernelNode_v2(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies,
                                 size_t count, const CUDA_KERNEL_NODE_PARAMS *kernel)
{
    ENTER(NEED_INIT);
    struct work *work;
    TRY(work_for_kernel_node(&work, kernel));
    return add_node(node, graph, dependencies, count, work);
}

CUresult cuGraphAddMemcpyNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies,
                              size_t count, const CUDA_MEMCPY3D *copy, CUcontext context)
{
    ENTER(NEED_INIT);
    struct work *work;
    REQUIRE(copy, INVALID_VALUE);
    TRY(work_for_copy(&work, copy));
    return add_node(node, graph, dependencies, count, work);
}

CUresult cuGraphAddMemsetNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies,
                              size_t count, const CUDA_MEMSET_NODE_PARAMS *fill, CUcontext context)
{
    ENTER(NEED_INIT);
    struct work *work;
    REQUIRE(fill, INVALID_VALUE);
    TRY(work_for_fill(&work, fill));
    return add_node(node, graph, dependencies, count, work);
}

CUresult cuGraphAddHostNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies,
                            size_t count, const CUDA_HOST_NODE_PARAMS *host)
{
    ENTER(NEED_INIT);
    REQUIRE(host && host->fn, INVALID_VALUE);
    return add_node(node, graph, dependencies, count,
                    work_for_host_function(host->fn, host->userData));
}

CUresult cuGraphAddEmptyNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies,
                             size_t count)
{
    ENTER(NEED_INIT);
    return add_node(node, graph, dependencies, count, work_new(NULL, CU_GRAPH_NODE_TYPE_EMPTY, 0));
}

static CUresult list_nodes(CUgraph graph, CUgraphNode *nodes, size_t *count, bool only_roots)
{
    REQUIRE(object_is(graph, &graph_kind) && count, INVALID_VALUE);
    size_t found = 0;
    for (size_t i = 0; i < node_set_count(graph->nodes) && (!nodes || found < *count); i++) {
        CUgraphNode node = graph->nodes->nodes[i];
        if (only_roots && node->dependencies)
            continue;
        if (nodes)
            nodes[found] = node;
        found++;
    }
    for (size_t i = found; nodes && i < *count; i++)
        nodes[i] = NULL;
    return ANSWER(count, found);
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count)
{
    ENTER(NEED_INIT);
    return list_nodes(graph, nodes, count, false);
}

CUresult cuGraphGetRootNodes(CUgraph graph, CUgraphNode *nodes, size_t *count)
{
    ENTER(NEED_INIT);
    return list_nodes(graph, nodes, count, true);
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType *type)
{
    ENTER(NEED_INIT);
    REQUIRE(object_is(node, &node_kind), INVALID_VALUE);
    return ANSWER(type, node->work->node_type);
}

static bool is_kernel_node(CUgraphNode node)
{
    return object_is(node, &node_kind) && node->work->node_type == CU_GRAPH_NODE_TYPE_KERNEL;
}

CUresult cuGraphKernelNodeGetParams_v2(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS *kernel)
{
    ENTER(NEED_INIT);
    REQUIRE(is_kernel_node(node) && kernel, INVALID_VALUE);
    struct work *work = node->work;
    const struct shape *shape = &work->kernel.shape;
    for (size_t i = 0; work->kernel.twin->parameters[i].size; i++)
        node->parameters[i] = work->payload + work->kernel.twin->parameters[i].offset;
    CUfunction function = work->kernel.function;
    *kernel = (CUDA_KERNEL_NODE_PARAMS){
        .func = function,
        .kern = function->kernel,
        .ctx = function->module->context,
        .gridDimX = shape->grid[0],
        .gridDimY = shape->grid[1],
        .gridDimZ = shape->grid[2],
        .blockDimX = shape->block[0],
        .blockDimY = shape->block[1],
        .blockDimZ = shape->block[2],
        .sharedMemBytes = shape->shared_bytes,
        .kernelParams = node->parameters,
    };
    return CUDA_SUCCESS;
}

static CUresult set_kernel(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *kernel)
{
    struct work *work;
    REQUIRE(is_kernel_node(node), INVALID_VALUE);
    TRY(work_for_kernel_node(&work, kernel));
    free(node->work);
    node->work = work;
    return CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeSetParams_v2(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *kernel)
{
    ENTER(NEED_INIT);
    return set_kernel(node, kernel);
}

CUresult cuGraphExecKernelNodeSetParams_v2(CUgraphExec executable, CUgraphNode node,
                                           const CUDA_KERNEL_NODE_PARAMS *kernel)
{
    ENTER(NEED_INIT);
    REQUIRE(object_is(executable, &executable_kind) && is_kernel_node(node), INVALID_VALUE);
    REQUIRE(node->index < node_set_count(executable->graph->nodes), INVALID_VALUE);
    return set_kernel(executable->graph->nodes->nodes[node->index], kernel);
}

static bool is_copy_node(CUgraphNode node)
{
    return object_is(node, &node_kind) && node->work->node_type == CU_GRAPH_NODE_TYPE_MEMCPY;
}

CUresult cuGraphMemcpyNodeGetParams(CUgraphNode node, CUDA_MEMCPY3D *copy)
{
    ENTER(NEED_INIT);
    REQUIRE(is_copy_node(node), INVALID_VALUE);
    return ANSWER(copy, node->work->copy.description);
}

CUresult cuGraphExecMemcpyNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_MEMCPY3D *copy, CUcontext context)
{
    ENTER(NEED_INIT);
    struct work *work;
    REQUIRE(object_is(executable, &executable_kind) && is_copy_node(node) && copy, INVALID_VALUE);
    REQUIRE(node->index < node_set_count(executable->graph->nodes), INVALID_VALUE);
    TRY(work_for_copy(&work, copy));
    node = executable->graph->nodes->nodes[node->index];
    free(node->work);
    node->work = work;
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph,
                                     unsigned long long flags)
{
    ENTER(NEED_GOOD_CONTEXT);
    REQUIRE(executable && object_is(graph, &graph_kind), INVALID_VALUE);
    *executable = object_new(&executable_kind, call.context);
    (*executable)->graph = duplicate(graph, *executable);
    (*executable)->flags = flags;
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithParams(CUgraphExec *executable, CUgraph graph,
                                      CUDA_GRAPH_INSTANTIATE_PARAMS *parameters)
{
    CUresult result = cuGraphInstantiateWithFlags(parameters ? executable : NULL, graph,
                                                  parameters ? parameters->flags : 0);
    if (parameters) {
        parameters->hErrNode_out = NULL;
        parameters->result_out =
            result ? CUDA_GRAPH_INSTANTIATE_ERROR : CUDA_GRAPH_INSTANTIATE_SUCCESS;
    }
    return result;
}

CUresult cuGraphExecGetFlags(CUgraphExec executable, cuuint64_t *flags)
{
    ENTER(NEED_INIT);
    REQUIRE(object_is(executable, &executable_kind), INVALID_VALUE);
    return ANSWER(flags, executable->flags & ~(cuuint64_t)CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD);
}

CUresult cuGraphExecDestroy(CUgraphExec executable)
{
    ENTER(NEED_INIT);
    REQUIRE(object_is(executable, &executable_kind), INVALID_VALUE);
    object_drop(executable);
    return CUDA_SUCCESS;
}

static CUgraphExecUpdateResult compare(const struct node_set *old, const struct node_set *new)
{
    if (node_set_count(old) != node_set_count(new))
        return CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED;
    for (size_t i = 0; i < node_set_count(old); i++) {
        if (node_set_count(old->nodes[i]->dependencies) !=
            node_set_count(new->nodes[i]->dependencies))
            return CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED;
        if (old->nodes[i]->work->node_type != new->nodes[i]->work->node_type)
            return CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED;
    }
    return CU_GRAPH_EXEC_UPDATE_SUCCESS;
}

CUresult cuGraphExecUpdate_v2(CUgraphExec executable, CUgraph graph,
                              CUgraphExecUpdateResultInfo *info)
{
    ENTER(NEED_INIT);
    REQUIRE(object_is(executable, &executable_kind) && object_is(graph, &graph_kind) && info,
            INVALID_VALUE);
    *info =
        (CUgraphExecUpdateResultInfo){.result = compare(executable->graph->nodes, graph->nodes)};
    REQUIRE(info->result == CU_GRAPH_EXEC_UPDATE_SUCCESS, GRAPH_EXEC_UPDATE_FAILURE);
    object_drop(executable->graph);
    executable->graph = duplicate(graph, executable);
    return CUDA_SUCCESS;
}

static void queue_node(CUstream stream, const struct work *work)
{
    bool records = work->node_type == CU_GRAPH_NODE_TYPE_EVENT_RECORD;
    if (!records && work->node_type != CU_GRAPH_NODE_TYPE_WAIT_EVENT) {
        queue_push(stream, work_duplicate(work));
        return;
    }
    CUevent event = work->object.handle;
    if (event->object.id == work->object.id)
        (records ? event_queue_record : event_queue_wait)(event, stream);
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream)
{
    ENTER(NEED_INIT);
    REQUIRE(object_is(executable, &executable_kind), INVALID_VALUE);
    TRY(stream_resolve(&call, &stream));
    TRY(stream->context->fault);
    TRY(capture_forbid_on_stream(stream));
    const struct node_set *nodes = executable->graph->nodes;
    for (size_t i = 0; i < node_set_count(nodes); i++)
        queue_node(stream, nodes->nodes[i]->work);
    return CUDA_SUCCESS;
}

CUresult cuGraphUpload(CUgraphExec executable, CUstream stream)
{
    ENTER(NEED_INIT);
    REQUIRE(object_is(executable, &executable_kind), INVALID_VALUE);
    return stream_resolve(&call, &stream);
}
