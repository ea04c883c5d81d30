#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "protocol/arguments.h"
#include "protocol/shapes.h"
#include "worker/api/callbacks.h"
#include "worker/api/codecs.h"
#include "worker/backing/waits.h"
#include "worker/core/driver.h"
#include "worker/core/files.h"
#include "worker/policy/placeholders/placeholders.h"

CUDA_KERNEL_NODE_PARAMS_v1 *take_kernel_node_v1(struct request *request)
{
    CUDA_KERNEL_NODE_PARAMS_v1 *node = take_blob(&request->in, sizeof *node);
    if (node)
        take_kernel_arguments(request, node->func, &node->kernelParams, &node->extra);
    return node;
}

CUDA_KERNEL_NODE_PARAMS *take_kernel_node(struct request *request)
{
    CUDA_KERNEL_NODE_PARAMS *node = take_blob(&request->in, sizeof *node);
    if (node)
        take_kernel_arguments(request, node->func ? node->func : (CUfunction)node->kern,
                              &node->kernelParams, &node->extra);
    return node;
}

// Its host addresses are good here: the client has mapped them first.
CUDA_MEMCPY3D *take_copy_node(struct request *request)
{
    return take_blob(&request->in, sizeof(CUDA_MEMCPY3D));
}

// Only the client has something to do afterwards.
void give_copy_node(struct request *request, CUresult result, const CUDA_MEMCPY3D *node)
{
    (void)request, (void)result, (void)node;
}

CUDA_HOST_NODE_PARAMS *take_host_node(struct request *request)
{
    CUDA_HOST_NODE_PARAMS *node = take_blob(&request->in, sizeof *node);
    if (node && node->fn)
        node->fn = relay_host_function;
    return node;
}

CUDA_BATCH_MEM_OP_NODE_PARAMS *take_memory_operation_node(struct request *request)
{
    CUDA_BATCH_MEM_OP_NODE_PARAMS *node = take_blob(&request->in, sizeof *node);
    if (node)
        node->paramArray = take_blob(&request->in, node->count * sizeof *node->paramArray);
    return node;
}

CUDA_MEM_ALLOC_NODE_PARAMS *take_allocation_node(struct request *request)
{
    CUDA_MEM_ALLOC_NODE_PARAMS *node = take_blob(&request->in, sizeof *node);
    if (node)
        node->accessDescs =
            take_blob(&request->in, mul_sat(node->accessDescCount, sizeof *node->accessDescs));
    return node;
}

void give_allocation_node(struct request *request, CUresult result,
                          const CUDA_MEM_ALLOC_NODE_PARAMS *node)
{
    put_blob(&request->reply, node && !result ? &node->dptr : NULL, sizeof node->dptr);
}

CUgraphNodeParams *take_any_node(struct request *request)
{
    CUgraphNodeParams *node = take_blob(&request->in, sizeof *node);
    switch (node ? node->type : CU_GRAPH_NODE_TYPE_EMPTY) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
        take_kernel_arguments(request,
                              node->kernel.func ? node->kernel.func : (CUfunction)node->kernel.kern,
                              &node->kernel.kernelParams, &node->kernel.extra);
        break;
    case CU_GRAPH_NODE_TYPE_HOST:
        node->host.fn = node->host.fn ? relay_host_function : NULL;
        break;
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
        node->alloc.accessDescs =
            take_blob(&request->in, mul_sat(node->alloc.accessDescCount, sizeof(CUmemAccessDesc)));
        break;
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
        node->memOp.paramArray =
            take_blob(&request->in, node->memOp.count * sizeof *node->memOp.paramArray);
        break;
    case CU_GRAPH_NODE_TYPE_CONDITIONAL:
        node->conditional.phGraph_out = NULL;
        break;
    default:
        request->in.failed |= node && !node_type_crosses(node->type);
        break;
    }
    return node;
}

static void give_bodies(struct request *request, const CUDA_CONDITIONAL_NODE_PARAMS *node)
{
    size_t size = node->size * sizeof(CUgraph);
    CUgraph *bodies = node->phGraph_out ? request_scratch(request, size) : NULL;
    if (bodies)
        placeholders_restore(memcpy(bodies, node->phGraph_out, size), node->size);
    put_blob(&request->reply, bodies, size);
}

void give_any_node(struct request *request, CUresult result, const CUgraphNodeParams *node)
{
    if (result || !node)
        return;
    if (node->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC)
        put_blob(&request->reply, &node->alloc.dptr, sizeof node->alloc.dptr);
    if (node->type == CU_GRAPH_NODE_TYPE_CONDITIONAL)
        give_bodies(request, &node->conditional);
}

// The only argument of several calls.
static bool take_node(struct request *request, CUgraphNode *node)
{
    *node = (CUgraphNode)take_word(&request->in);
    return request_is_whole(request);
}

static CUresult give_node_arguments(struct request *request, CUfunction function, CUkernel kernel,
                                    void **listed, void **extra)
{
    struct function_facts facts = {0};
    size_t capacity = ARGUMENT_BYTES_LIMIT; // each argument has at least one byte
    struct parameter_place *places = request_scratch(request, capacity * sizeof *places);
    CUresult result = CUDA_SUCCESS;
    if (listed)
        result = worker_cvDescribeFunction(function ? function : (CUfunction)kernel, !function,
                                           &facts, places, capacity);
    if (!result)
        put_arguments(&request->reply, places, min_u64(facts.parameter_count, capacity), listed,
                      listed ? NULL : extra);
    return result;
}

CUresult serve_cuGraphKernelNodeGetParams(struct request *request)
{
    CUgraphNode node;
    CUDA_KERNEL_NODE_PARAMS_v1 got = {0};
    CUresult result = take_node(request, &node) ? driver->cuGraphKernelNodeGetParams(node, &got)
                                                : CUDA_ERROR_INVALID_VALUE;
    put_blob(&request->reply, result ? NULL : &got, sizeof got);
    return result ? result
                  : give_node_arguments(request, got.func, NULL, got.kernelParams, got.extra);
}

CUresult serve_cuGraphKernelNodeGetParams_v2(struct request *request)
{
    CUgraphNode node;
    CUDA_KERNEL_NODE_PARAMS got = {0};
    CUresult result = take_node(request, &node) ? driver->cuGraphKernelNodeGetParams_v2(node, &got)
                                                : CUDA_ERROR_INVALID_VALUE;
    put_blob(&request->reply, result ? NULL : &got, sizeof got);
    return result ? result
                  : give_node_arguments(request, got.func, got.kern, got.kernelParams, got.extra);
}

CUresult serve_cuGraphBatchMemOpNodeGetParams(struct request *request)
{
    CUgraphNode node;
    CUDA_BATCH_MEM_OP_NODE_PARAMS got = {0};
    CUresult result = take_node(request, &node) ? driver->cuGraphBatchMemOpNodeGetParams(node, &got)
                                                : CUDA_ERROR_INVALID_VALUE;
    if (!result) {
        put_blob(&request->reply, &got, sizeof got);
        put_blob(&request->reply, got.paramArray, got.count * sizeof *got.paramArray);
    }
    return result;
}

CUresult serve_cuGraphMemAllocNodeGetParams(struct request *request)
{
    CUgraphNode node;
    CUDA_MEM_ALLOC_NODE_PARAMS got = {0};
    CUresult result = take_node(request, &node) ? driver->cuGraphMemAllocNodeGetParams(node, &got)
                                                : CUDA_ERROR_INVALID_VALUE;
    if (!result) {
        put_blob(&request->reply, &got, sizeof got);
        put_blob(&request->reply, got.accessDescs, got.accessDescCount * sizeof *got.accessDescs);
    }
    return result;
}

CUresult serve_cuGraphNodeGetParams(struct request *request)
{
    CUgraphNode node;
    CUgraphNodeParams got = {0};
    CUresult result = take_node(request, &node) ? driver->cuGraphNodeGetParams(node, &got)
                                                : CUDA_ERROR_INVALID_VALUE;
    struct message *reply = &request->reply;
    put_blob(reply, result ? NULL : &got, sizeof got);
    switch (result ? CU_GRAPH_NODE_TYPE_EMPTY : got.type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
        return give_node_arguments(request, got.kernel.func, got.kernel.kern,
                                   got.kernel.kernelParams, got.kernel.extra);
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
        put_blob(reply, got.memOp.paramArray, got.memOp.count * sizeof *got.memOp.paramArray);
        break;
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
        put_blob(reply, got.alloc.accessDescs, got.alloc.accessDescCount * sizeof(CUmemAccessDesc));
        break;
    case CU_GRAPH_NODE_TYPE_CONDITIONAL:
        give_bodies(request, &got.conditional);
        break;
    default:
        break;
    }
    return result;
}

CUresult serve_cuGraphLaunch(struct request *request)
{
    CUgraphExec graph = (CUgraphExec)take_word(&request->in);
    CUstream stream = (CUstream)take_word(&request->in);
    return request_is_whole(request) ? driver->cuGraphLaunch(graph, stream)
                                     : CUDA_ERROR_INVALID_VALUE;
}

struct listing {
    struct copied_memory *copies;
    size_t capacity;
    size_t count;
};

static CUresult list_sides(struct listing *listing, CUgraphNode node, CUgraphNode outermost)
{
    CUDA_MEMCPY3D copy = {0};
    CUresult result = driver->cuGraphMemcpyNodeGetParams(node, &copy);
    for (int source = 0; !result && source < 2; source++) {
        struct rows rows = rows_of(&(CUDA_MEMCPY3D_PEER){COPY_3D_FIELDS(&copy)}, source);
        CUpointer_attribute asked = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
        unsigned type = 0;
        driver->cuPointerGetAttributes(1, &asked, (void *[]){&type}, rows.first);
        if (rows.base && rows.size && !type && listing->count++ < listing->capacity)
            listing->copies[listing->count - 1] =
                (struct copied_memory){(uintptr_t)outermost, {rows.first, rows.size}};
    }
    return result;
}

// NOLINTNEXTLINE(misc-no-recursion): the driver itself recurses as deep
static CUresult list_copies(struct listing *listing, CUgraph graph, CUgraphNode outermost)
{
    size_t count = 0;
    CUresult result = driver->cuGraphGetNodes(graph, NULL, &count);
    if (result || !count)
        return result;
    CUgraphNode *nodes = calloc(count, sizeof(CUgraphNode));
    result = nodes ? driver->cuGraphGetNodes(graph, nodes, &count) : CUDA_ERROR_OUT_OF_MEMORY;
    for (size_t i = 0; !result && i < count; i++) {
        CUgraphNodeType type;
        CUgraph child;
        result = driver->cuGraphNodeGetType(nodes[i], &type);
        if (!result && type == CU_GRAPH_NODE_TYPE_MEMCPY)
            result = list_sides(listing, nodes[i], outermost ? outermost : nodes[i]);
        if (!result && type == CU_GRAPH_NODE_TYPE_GRAPH &&
            !(result = driver->cuGraphChildGraphNodeGetGraph(nodes[i], &child)))
            result = list_copies(listing, child, outermost ? outermost : nodes[i]);
    }
    free(nodes);
    return result;
}

CUresult worker_cvListPageableCopies(CUgraph graph, struct copied_memory *copies, size_t capacity,
                                     size_t *count)
{
    if (!copies || !count)
        return CUDA_ERROR_INVALID_VALUE;
    struct listing listing = {copies, capacity, 0};
    CUresult result = list_copies(&listing, graph, NULL);
    *count = listing.count;
    return result;
}

static CUresult print_graph(CUgraph graph, int descriptor, unsigned flags)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    return driver->cuGraphDebugDotPrint(graph, path, flags);
}

CUresult worker_cvPrintGraph(CUgraph graph, file_id file, unsigned flags)
{
    int descriptor = file_take(file);
    if (descriptor < 0)
        return CUDA_ERROR_OPERATING_SYSTEM;
    CUresult result = print_graph(graph, descriptor, flags);
    close(descriptor);
    return result;
}

CUresult worker_cvDrawGraph(CUgraph graph, unsigned flags, char *text, size_t capacity,
                            size_t *size)
{
    if (!text || !size)
        return CUDA_ERROR_INVALID_VALUE;
    int descriptor = memfd_create("culvert-graph", MFD_CLOEXEC);
    if (descriptor < 0)
        return CUDA_ERROR_OPERATING_SYSTEM;
    CUresult result = print_graph(graph, descriptor, flags);
    *size = (size_t)lseek(descriptor, 0, SEEK_END);
    if (!result && pread(descriptor, text, capacity, 0) != (ssize_t)min_u64(capacity, *size))
        result = CUDA_ERROR_OPERATING_SYSTEM;
    close(descriptor);
    return result;
}

CUresult worker_cvEndCapture(CUstream stream, CUgraph *graph, size_t *node_count)
{
    if (!graph || !node_count)
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = driver->cuStreamEndCapture(stream, graph);
    if (!result && driver->cuGraphGetNodes(*graph, NULL, node_count))
        *node_count = SIZE_MAX;
    return result;
}

CUresult worker_cvEndCaptureAs(CUstream stream, uint64_t placeholder)
{
    CUgraph graph = NULL;
    CUresult result = driver->cuStreamEndCapture(stream, &graph);
    placeholders_resolve(&graph, 1);
    return result || !placeholder || placeholder_bind(placeholder, graph)
               ? result
               : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult worker_cvNameLastNode(CUstream stream, uint64_t placeholder)
{
    CUstreamCaptureStatus status;
    CUgraph graph;
    const CUgraphNode *nodes = NULL;
    const CUgraphEdgeData *edges = NULL;
    size_t count = 0;
    CUresult result =
        driver->cuStreamGetCaptureInfo_v3(stream, &status, NULL, &graph, &nodes, &edges, &count);
    if (result || status != CU_STREAM_CAPTURE_STATUS_ACTIVE || count != 1 ||
        !edges_are_plain(edges, count))
        return result ?: CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    CUgraphNode node = *nodes;
    placeholders_resolve(&node, 1);
    return placeholder_bind(placeholder, node) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult worker_cvInstantiate(CUgraphExec *executable, CUgraph graph, unsigned long long flags,
                              int *has_waited)
{
    if (!has_waited)
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = driver->cuGraphInstantiateWithFlags(executable, graph, flags);
    *has_waited = !result && await_context_briefly();
    return result;
}

CUresult worker_cvBeginRecapture(CUstream stream, CUstreamCaptureMode mode, CUgraph graph)
{
    return driver->cuStreamBeginRecaptureToGraph(stream, mode, graph, NULL, NULL);
}
